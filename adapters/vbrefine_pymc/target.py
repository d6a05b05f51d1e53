"""A PyMC model as a `Target`, with and without its discrete latents.

Both classes only delegate. `vbrefine.target.capabilities` documents their methods. An import inside a method
saves start-up time, for a capability that few calls use; none of them hides a cycle.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vbrefine.arrays import Array, Rng
from vbrefine.protocols import Differentiable
from vbrefine.target.base import Labels
from vbrefine.target.hierarchy import Site
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.target.layout import Block
from vbrefine.target.rows import Batches, Rows
from vbrefine.target.separation import Separable
from vbrefine.target.simulation import Simulations
from vbrefine_pymc.capabilities import diagnosis, likelihood, log_prior
from vbrefine_pymc.capabilities.hierarchy import get_sites
from vbrefine_pymc.capabilities.identity import compute_model_digest
from vbrefine_pymc.capabilities.interpreted_density import interpret_log_density
from vbrefine_pymc.capabilities.normalizer import compute_log_normalizer
from vbrefine_pymc.capabilities.prior import sample_prior
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph_target import GraphTarget

if TYPE_CHECKING:
    from vbrefine_pymc.capabilities.marginalization import MarginalModel


class PyMCTarget(GraphTarget):
    """The log joint of a PyMC model on its current data. `ModelContext` documents the arguments."""

    def __init__(self, model: Any, backend: str = "auto", any_length: bool = False) -> None:
        self.context = ModelContext(model, backend, any_length)
        super().__init__(self.context)

    @property
    def source(self) -> Any:
        """The model as the user gave it."""
        return self.context.source

    @property
    def model(self) -> Any:
        """The model on all rows, which differs from `source` only if that uses `pm.Minibatch`."""
        return self.context.model

    @property
    def labels(self) -> Labels:  # type: ignore[override]
        return self.context.labels

    @property
    def deterministics(self) -> Mapping[str, int]:  # type: ignore[override]
        return self.context.deterministic_sizes

    @property
    def unconstrained_names(self) -> dict[str, str]:
        values = self.model.rvs_to_values
        return {values[rv].name: rv.name for rv in self.model.free_RVs if values[rv].name != rv.name}

    def initial_point(self, initvals: Mapping[str, Any]) -> Array:
        return self.context.compute_initial_point(initvals)

    def constrain(self, points: Array, deterministics: Sequence[str]) -> dict[str, Array]:
        return self.context.constrain_points(points, deterministics)

    def data(self) -> dict[str, dict[str, Array]]:
        return self.context.get_data()

    def density_once(self, points: Array) -> Array:
        log_densities = interpret_log_density(self.context, points)
        return self.density(points) if log_densities is None else log_densities

    def prior_points(self, count: int, rng: Rng) -> Array:
        return sample_prior(self.context, count, rng)

    def compute_digest(self) -> str | None:
        return compute_model_digest(self.context)

    def compute_log_normalizer(self) -> float | None:
        return compute_log_normalizer(self.context)

    def log_likelihood(self, points: Array) -> dict[str, Array]:
        return likelihood.compute_log_likelihood(self.context, points)

    def get_log_likelihood_labels(self) -> Labels:
        return likelihood.get_log_likelihood_labels(self.context)

    def compute_log_prior(self, points: Array) -> dict[str, Array]:
        return log_prior.compute_log_prior(self.context, points)

    def get_log_prior_labels(self) -> Labels:
        return log_prior.get_log_prior_labels(self.context)

    def explain(self, points: Array) -> str:
        return diagnosis.explain_nonfinite_density(self.context, points)

    def explain_singularity(self, points: Array) -> str:
        return diagnosis.explain_singularity(self.context, points)

    def sites(self) -> Sequence[Site]:
        return get_sites(self.context)

    def get_latent_structure(self) -> LatentStructure | None:
        from vbrefine_pymc.capabilities.latent_structure import get_latent_structure

        return get_latent_structure(self.context)

    def may_have_latent_field(self) -> bool:
        from vbrefine_pymc.capabilities.latent_structure import may_have_latent_field

        return may_have_latent_field(self.context)

    def separable(self, block: Block) -> Sequence[Separable]:
        if not block.is_discrete:
            return []
        from vbrefine_pymc.capabilities.separation import FactorGraph, find_separable_sets

        return self.context.data_cache.get_or_build(
            ("separable", block.name),
            lambda: find_separable_sets(FactorGraph.from_context(self.context), block),
        )

    def summed_out(self) -> MarginalTarget | None:
        if not self.layout.discrete_size:
            return None
        from vbrefine_pymc.capabilities.marginalization import marginalize_indicators

        marginal_model = marginalize_indicators(self.context)
        return None if marginal_model is None else MarginalTarget(self, marginal_model)

    def is_log_concave(self) -> bool:
        from vbrefine_pymc.analysis.concavity import is_concave

        return not self.layout.discrete_size and is_concave(self.context.extract_log_joint())

    def compile_for_nutpie(self) -> Callable[[Array], Any] | None:
        from vbrefine_pymc.capabilities.compiled_sampling import compile_for_nutpie

        return compile_for_nutpie(self.context)

    def read_fit(self, fitted: object) -> Any:
        from vbrefine_pymc.capabilities.fitted import convert_pymc_fit

        return convert_pymc_fit(self.context, fitted)

    def minibatches(self, batch_size: int | None) -> Batches | None:
        if batch_size is None and self.source is self.model:
            return None
        from vbrefine_pymc.capabilities.minibatches import build_minibatches

        return build_minibatches(self.context, batch_size, self.has_gradient)

    def rows(self) -> Rows:
        from vbrefine_pymc.capabilities.rows import ModelRows

        return ModelRows(self.context, self.has_gradient)

    def conjugate_model(self, point: Sequence[str], origins: Mapping[str, Array] | None = None) -> Any:
        from vbrefine_pymc.capabilities.conjugacy.reader import get_conjugate_joint

        return get_conjugate_joint(self.context, point, origins)

    def log_jacobian(self, names: Sequence[str]) -> Differentiable | None:
        from vbrefine_pymc.capabilities.jacobians import build_log_jacobian

        return build_log_jacobian(self.context, names)

    def posterior_predictive(self, posterior: Any, rng: Rng) -> dict[str, Array] | None:
        from vbrefine_pymc.capabilities.predictive import sample_posterior_predictive

        return sample_posterior_predictive(self.context, posterior, rng)

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        from vbrefine_pymc.capabilities.unconstraining import unconstrain_values

        return unconstrain_values(self.context, values)

    def build_masked_target(self, name: str, shape: tuple[int, ...]) -> tuple[PyMCTarget, str]:
        from vbrefine_pymc.capabilities.holding_out import build_masked_model

        model, mask_name = build_masked_model(self.context, name, shape)
        return PyMCTarget(model, self.backend), mask_name

    def simulate(self, count: int, rng: Rng) -> Simulations:
        from vbrefine_pymc.capabilities.simulation import simulate_datasets

        model, points, datasets = simulate_datasets(self.context, count, rng)
        return Simulations(PyMCTarget(model, self.backend), points, datasets)

    @contextmanager
    def with_data(self, data: Mapping[str, Any]) -> Iterator[PyMCTarget]:
        from vbrefine_pymc.capabilities.datasets import substitute_data

        with substitute_data(self.context, data):
            yield PyMCTarget(self.source, self.backend, any_length=True)


class MarginalTarget(GraphTarget):
    """The target `whole` with the indicators of `marginal_model` marginalised out."""

    def __init__(self, whole: PyMCTarget, marginal_model: MarginalModel) -> None:
        super().__init__(marginal_model)
        self.whole, self._marginal_model = whole, marginal_model

    @property
    def labels(self) -> Labels:  # type: ignore[override]
        return self.whole.labels

    @property
    def deterministics(self) -> Mapping[str, int]:  # type: ignore[override]
        return self.whole.deterministics

    def separable(self, block: Block) -> Sequence[Separable]:
        if not block.is_discrete:
            return []
        from vbrefine_pymc.capabilities.separation import find_separable_sets

        model = self._marginal_model
        return model.data_cache.get_or_build(
            ("separable", block.name), lambda: find_separable_sets(model.get_factor_graph(), block)
        )

    def complete(self, points: Array) -> Array:
        return self._marginal_model.complete_points(points)

    def initial_point(self, initvals: Mapping[str, Any]) -> Array:
        return self.whole.initial_point(initvals)[self._marginal_model.retained_indices]

    def prior_points(self, count: int, rng: Rng) -> Array:
        return self.whole.prior_points(count, rng)[:, self._marginal_model.retained_indices]

    def constrain(self, points: Array, deterministics: Sequence[str]) -> dict[str, Array]:
        return self.whole.constrain(self.complete(points), deterministics)

    def data(self) -> dict[str, dict[str, Array]]:
        return self.whole.data()

    def log_likelihood(self, points: Array) -> dict[str, Array]:
        return self.whole.log_likelihood(self.complete(points))

    def get_log_likelihood_labels(self) -> Labels:
        return self.whole.get_log_likelihood_labels()

    def compute_log_prior(self, points: Array) -> dict[str, Array]:
        return self.whole.compute_log_prior(self.complete(points))

    def get_log_prior_labels(self) -> Labels:
        return self.whole.get_log_prior_labels()

    def log_jacobian(self, names: Sequence[str]) -> Differentiable | None:
        return self._marginal_model.build_log_jacobian(names)

    def explain(self, points: Array) -> str:
        return self.whole.explain(self.complete(points))

    def sites(self) -> Sequence[Site]:
        return self.whole.sites()
