"""The state that the adapter's capabilities share: one PyMC model on its current data."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import cloudpickle
import numpy as np
from pymc.backends.arviz import find_observations
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from vbrefine.arrays import Array, apply_in_chunks
from vbrefine.target.base import Labels
from vbrefine.target.layout import Block, Layout
from vbrefine.validation import format_unknown_name
from vbrefine_pymc.analysis.blocks import build_block
from vbrefine_pymc.analysis.initial_points import InitialPointSampler
from vbrefine_pymc.analysis.log_joint import build_terms
from vbrefine_pymc.analysis.validation import prepare_model
from vbrefine_pymc.backends.evaluator import BACKENDS, BatchFunction, GraphEvaluator
from vbrefine_pymc.cache import GraphCache, get_model_cache
from vbrefine_pymc.graph.extraction import Graph, StaticLengths, extract_graph, get_value

# The typical number of points in one stage's sample. It only decides whether a graph is worth compiling.
TYPICAL_SAMPLE_SIZE = 3_000
# A copy of a larger array for the result would add noticeably to a run's peak memory.
MAX_COPIED_DATA_BYTES = 2**26

type GraphBuilder = Callable[[], Sequence[Variable]]


class ModelContext:
    """A validated model with its layout, back end and caches. It binds graphs to the model's current data.

    Args:
        source: The user's PyMC model.
        backend: One of `BACKENDS`.
        any_length: Build graphs that also serve data sets with other row counts. The caller guarantees
            that only `pm.Data` has changed since the model's previous context was created.

    Attributes:
        model: `source`, or a copy on all rows if it uses `pm.Minibatch`.
        auxiliary_backend: The back end for graphs other than the log joint, such as the deterministics.
        initial_point: The flat initial point when no `initvals` are given.
        static_lengths: The axis lengths that are built into graphs, or None for all lengths.
        model_cache: For results that hold for any data.
        graph_cache: For graphs that hold for any data with the same shape signature.
        data_cache: For results that depend on the data's values. It is not shared with other contexts.
    """

    def __init__(self, source: Any, backend: str = "auto", any_length: bool = False) -> None:
        if backend not in BACKENDS:
            raise ValueError(format_unknown_name("backend", backend, BACKENDS))
        self.source, self.backend = source, backend
        self.auxiliary_backend = "pytensor" if backend == "pytensor" else "auto"
        self.model = model = prepare_model(source)
        self.model_cache = get_model_cache(model, is_unchanged=any_length)

        values = self._compute_initial_values({}) if model.free_RVs else {}
        self.layout = Layout(self._get_block(rv, values[rv.name].shape) for rv in model.free_RVs)
        self.initial_point = self.layout.join(values)
        coords = {dim: labels for dim, labels in model.coords.items() if labels is not None}
        self.labels = Labels(dict(model.named_vars_to_dims), coords)

        # A length that is empty, broadcasts or equals a free variable's changes the graph, so is static.
        block_lengths = (length for block in self.layout.blocks for length in block.shape)
        self.static_lengths: StaticLengths = {0, 1, *block_lengths} if any_length else None
        self.graph_cache = self.model_cache.get_graph_cache(self.layout, self.static_lengths)
        self.data_cache = GraphCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_context, (self._pickled_source, self.backend)

    @cached_property
    def deterministic_sizes(self) -> dict[str, int]:
        """The number of values in one draw of each deterministic."""
        names = tuple(variable.name for variable in self.model.deterministics)
        values = self._bind_variables(names, 1)(self.initial_point[None]) if names else []
        return {name: value.size for name, value in zip(names, values, strict=True)}

    def get_value_variable(self, name: str) -> Variable:
        """Return the input of the log joint that holds the unconstrained value of a free variable."""
        return self.model.rvs_to_values[self.model[name]]

    def get_terms(self) -> dict[str, Variable]:
        """Return each variable's and potential's unsummed log density, by name."""
        return self.model_cache.get_or_build("terms", lambda: build_terms(self.model))

    def get_data(self) -> dict[str, dict[str, Array]]:
        """Return the groups of data that `pm.sample` stores. A large `pm.Data` is a read-only view."""
        model = self.model
        read = set(ancestors([*model.basic_RVs, *model.deterministics, *model.potentials]))
        observed_only = set(model.rvs_to_values.values()) - read
        constants = {x.name: _copy_or_view(get_value(x)) for x in model.data_vars if x not in observed_only}
        return {"observed_data": find_observations(model), "constant_data": constants}

    def compute_initial_point(self, initvals: Mapping[str, Any]) -> Array:
        """Return a flat point at which the variables in `initvals` have those constrained values."""
        if not initvals:
            return self.initial_point
        overrides = {self.model[name]: value for name, value in initvals.items()}
        return self.layout.join(self._compute_initial_values(overrides))

    def constrain_points(self, points: Array, deterministics: Sequence[str] = ()) -> dict[str, Array]:
        """Return the free variables and the named deterministics at flat `points`, draws first."""
        free_variables = self.model.free_RVs
        transformed = tuple(rv.name for rv in free_variables if self.model.rvs_to_transforms[rv] is not None)
        values = self.layout.split(points)
        for names in filter(None, (transformed, tuple(deterministics))):
            values |= dict(zip(names, self._bind_variables(names, TYPICAL_SAMPLE_SIZE)(points), strict=True))
        return {name: values[name] for name in (*(rv.name for rv in free_variables), *deterministics)}

    def extract_graph(self, outputs: Sequence[Variable], layout: Layout | None = None) -> Graph:
        """Return `outputs` as a function of the data and the blocks of `layout`, by default the model's."""
        blocks = (layout or self.layout).blocks
        shapes = {self.get_value_variable(block.name): block.shape for block in blocks}
        return extract_graph(outputs, shapes, self.model.check_bounds, self.static_lengths)

    def extract_log_joint(self) -> Graph:
        return self.graph_cache.get_or_build(
            "extracted", lambda: self.extract_graph([self.model_cache.log_joint])
        )

    def bind_function(
        self, key: Hashable, build_outputs: GraphBuilder, evaluation_count: float
    ) -> BatchFunction:
        """Return a function from flat points to the values of some graphs, on the current data.

        Args:
            key: Identifies the graphs in the caches.
            build_outputs: Returns the graphs, in terms of the model's value variables.
            evaluation_count: The expected total number of points, which decides whether to compile.
        """
        function = self.data_cache.get_or_build(
            ("function", key, evaluation_count),
            lambda: (
                self._get_evaluator(key, build_outputs).bind(self.auxiliary_backend, evaluation_count).run
            ),
        )
        return partial(apply_in_chunks, function)

    @cached_property
    def _pickled_source(self) -> bytes:
        return cloudpickle.dumps(self.source)

    def _get_evaluator(self, key: Hashable, build_outputs: GraphBuilder) -> GraphEvaluator:
        return self.graph_cache.get_or_build(
            ("evaluator", key), lambda: GraphEvaluator(self.extract_graph(build_outputs()), self.layout)
        )

    def _bind_variables(self, names: tuple[str, ...], evaluation_count: float) -> BatchFunction:
        def build_outputs() -> list[Variable]:
            return self.model.replace_rvs_by_values([self.model[name] for name in names])

        return self.bind_function(("variables", names), build_outputs, evaluation_count)

    def _get_block(self, variable: Variable, shape: tuple[int, ...]) -> Block:
        if "float" not in variable.dtype:  # not cached, as its bounds may depend on the data
            return build_block(self.model, variable, shape)
        return self.model_cache.get_or_build(
            ("block", variable.name, shape), lambda: build_block(self.model, variable, shape)
        )

    def _compute_initial_values(self, overrides: Mapping[Variable, Array]) -> dict[str, Array]:
        def build_sampler() -> InitialPointSampler:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Support point not defined")
                return InitialPointSampler(self.model, {**self.model.rvs_to_initial_values, **overrides})

        sampler = build_sampler() if overrides else self.model_cache.get_or_build("initial", build_sampler)
        return sampler.sample_point(np.random.default_rng(0))


def _copy_or_view(value: Any) -> Any:
    """A view is safe, because `pm.set_data` replaces an array instead of writing to it."""
    if not isinstance(value, np.ndarray) or value.nbytes <= MAX_COPIED_DATA_BYTES:
        return value.copy()
    return np.broadcast_to(value, value.shape)


@lru_cache(1)
def _restore_context(pickled_source: bytes, backend: str) -> ModelContext:
    """A process pool sends the target with every task. The cache lets a worker build its context once."""
    return ModelContext(cloudpickle.loads(pickled_source), backend)
