"""`NumPyroTarget`, which implements `Target` and its capabilities with the functions of a `Program`."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.errors import ModelError
from vbrefine.protocols import DifferentiableFunction
from vbrefine.results.datasets import SAMPLE_DIMS, escape_name
from vbrefine.target.base import Labels, Target
from vbrefine.target.hierarchy import Site
from vbrefine.target.jax_batches import JaxBatches
from vbrefine.target.layout import Layout
from vbrefine_numpyro.digest import hash_computation
from vbrefine_numpyro.hierarchy import build_site, find_parents
from vbrefine_numpyro.model import NumPyroModel, enter_tracing_context
from vbrefine_numpyro.program import SEED_BLOCK, Model, Program, Values, compute_site_log_prob

logger = logging.getLogger(__name__)

SEED_LIMIT = 2**31  # exclusive; smaller seeds are exact both as float64 coordinates and as int32


class NumPyroTarget(Target):
    """A NumPyro model. Each method compiles its function on first use.

    The optional methods are specified in `vbrefine.target.capabilities`.
    """

    def __init__(self, model: NumPyroModel | Program, backend: str = "auto") -> None:
        if backend not in ("auto", "jax"):
            raise ModelError(f"A NumPyro model runs on JAX, not on backend={backend!r}. Omit backend.")
        self._program = model if isinstance(model, Program) else Program(model)
        self._latest_program = self._program  # `with_data` reuses its compiled functions
        self._structure = self._program.structure
        self.layout = self._structure.layout
        self.deterministics = self._structure.deterministic_sizes
        self.labels = Labels(self._structure.dims, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_target, (cloudpickle.dumps(self._program.source),)

    @cached_property
    def has_gradient(self) -> bool:  # type: ignore[override]
        return self._gradient_function is not None

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        assert self._gradient_function is not None
        log_densities, gradients = self._gradient_function(points)
        return log_densities, gradients

    def density(self, points: Array) -> Array:
        return self._density_function(points)[0]

    def initial_point(self, initvals: Mapping[str, Any]) -> Array:
        program = self._program
        arrays = {
            name: np.asarray(value, int if name in program.discrete_names else float)
            for name, value in initvals.items()
        }
        with enter_tracing_context():
            values = jax.jit(program.compute_initial_values)(arrays) if arrays else program.build_origin()
        return self.layout.join(values)

    def constrain(self, points: Array, deterministics: Sequence[str]) -> dict[str, Array]:
        names = (*self._structure.latent_shapes, *deterministics)

        def constrain_point(model: Model, values: Values) -> list[Any]:
            constrained = self._program.constrain(model, values)
            return [jnp.asarray(constrained[name]) for name in names]

        outputs = self._program.compile(("constrain", names), constrain_point)(points)
        return dict(zip(names, outputs, strict=True))

    def prior_points(self, count: int, rng: Rng) -> Array:
        try:
            sample = self._program.compile("prior", self._program.sample_prior_point, Layout([SEED_BLOCK]))
        except NotImplementedError:
            logger.debug("No prior draws: a distribution has no sampler")
            return np.full((count, self.layout.size), np.nan)
        return sample(_sample_seeds(count, rng))[0]

    def data(self) -> dict[str, dict[str, Array]]:
        names = self._structure.observed_names

        def read_observed_values(model: Model, values: Values) -> list[Any]:
            sites = self._program.trace_sites(model, values)
            return [jnp.asarray(sites[name]["value"]) for name in names]

        outputs = self._program.compile("observed", read_observed_values)(self.initial_point({})[None])
        return {"observed_data": {name: output[0] for name, output in zip(names, outputs, strict=True)}}

    def compute_digest(self) -> str | None:
        program, structure = self._program, self._structure

        def compute_outputs(values: Values) -> list[Any]:
            model = program.bind_model()
            constrained, sites = program.constrain(model, values), program.trace_sites(model, values)
            observed = {name: sites[name]["value"] for name in structure.observed_names}
            return [program.compute_log_joint(model, values), constrained, observed]

        metadata = (
            self.layout.blocks,
            structure.observed_names,
            structure.deterministic_sizes,
            structure.dims,
        )
        with enter_tracing_context():
            return hash_computation(jax.make_jaxpr(compute_outputs)(program.build_origin()), repr(metadata))

    def compute_log_normalizer(self) -> float | None:
        return 0.0 if self._structure.is_normalized else None

    def log_jacobian(self, names: Sequence[str]) -> DifferentiableFunction:
        function = partial(self._program.compute_log_jacobian, tuple(names))
        return DifferentiableFunction(
            self._program.compile(("log_jacobian", *names), function, with_gradient=True)
        )

    def log_likelihood(self, points: Array) -> dict[str, Array]:
        if not self._structure.observed_names:
            raise ModelError(
                "The model has no site with obs=, so no log likelihood. Omit log_likelihood=True."
            )
        return self._compute_site_log_probs(self._structure.observed_names, points)

    def explain(self, points: Array) -> str:
        structure = self._structure
        names = [*structure.latent_shapes, *structure.observed_names, *structure.factor_names]
        is_finite = {
            name: np.isfinite(log_probs).reshape(len(points), -1).all(axis=1)
            for name, log_probs in self._compute_site_log_probs(names, points).items()
        }
        # Prefer the sites that are non-finite at every point to those that are non-finite at the first.
        nonfinite_names = [name for name in names if not is_finite[name].any()] or [
            name for name in names if not is_finite[name][0]
        ]
        return (
            f"The log density of {', '.join(nonfinite_names)} is not finite: look for data that are NaN or "
            "outside the support, and for parameters out of range."
        )

    def sites(self) -> Sequence[Site]:
        return self._hierarchical_sites

    def posterior_predictive(self, posterior: Any, rng: Rng) -> dict[str, Array] | None:
        shapes = self._structure.latent_shapes
        constrained_blocks = [replace(block, shape=shapes[block.name]) for block in self.layout.blocks]
        layout = Layout([*constrained_blocks, SEED_BLOCK])
        draws = [
            posterior[escape_name(block.name)].transpose(*SAMPLE_DIMS, ...).values
            for block in constrained_blocks
        ]
        draw_count = math.prod(draws[0].shape[:2])
        columns = [values.reshape(draw_count, -1) for values in draws]
        points = np.hstack([*columns, _sample_seeds(draw_count, rng)])
        try:
            replicates = self._program.compile("predictive", self._program.sample_replicates, layout)(points)
        except NotImplementedError:  # a distribution with no sampler
            return None
        return dict(zip(self._structure.observed_names, replicates, strict=True)) or None

    @contextmanager
    def with_data(self, data: Mapping[str, Any]) -> Iterator[NumPyroTarget]:
        """Yield a target in which `data` replaces the model function's arguments, by name."""
        self._latest_program = self._latest_program.with_source(self._program.source.replace(data))
        yield NumPyroTarget(self._latest_program)

    def _compute_site_log_probs(self, names: list[str], points: Array) -> dict[str, Array]:
        def compute_log_probs(model: Model, values: Values) -> list[Any]:
            sites = self._program.trace_sites(model, values)
            return [compute_site_log_prob(sites[name]) for name in names]

        outputs = self._program.compile(("pointwise", *names), compute_log_probs)(points)
        return dict(zip(names, outputs, strict=True))

    @cached_property
    def _gradient_function(self) -> JaxBatches | None:
        if not self.layout.continuous_size:
            return None
        try:
            return self._program.compile("gradient", self._program.compute_log_joint, with_gradient=True)
        except (ValueError, NotImplementedError) as error:
            # A while loop or a callback is not differentiable. `_density_function` re-raises any other error.
            logger.debug("No gradient: differentiation raised %s", type(error).__name__)
            return None

    @cached_property
    def _density_function(self) -> JaxBatches:
        # Unless discrete moves need many density-only calls, a second compilation costs more than it saves.
        if self._gradient_function is not None and not self.layout.discrete_size:
            return self._gradient_function
        return self._program.compile("density", self._program.compute_log_joint)

    @cached_property
    def _hierarchical_sites(self) -> list[Site]:
        parents_by_name = find_parents(self._program) if self.has_gradient else {}
        return [build_site(self._program, name, parents) for name, parents in parents_by_name.items()]


def _sample_seeds(count: int, rng: Rng) -> Array:
    """Return values of `SEED_BLOCK`, of shape (count, 1)."""
    return rng.integers(SEED_LIMIT, size=(count, 1)).astype(float)


@lru_cache(1)
def _unpickle_target(pickled_model: bytes) -> NumPyroTarget:
    """Cached because a process pool sends the target with every task, and compiling is slow."""
    return NumPyroTarget(cloudpickle.loads(pickled_model))
