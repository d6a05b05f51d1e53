"""Treats a model as a sum over independent rows, and evaluates it on any subset of them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.subtensor import AdvancedSubtensor

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.target.layout import Layout
from vbrefine_pymc.backends.evaluator import BatchFunction, GraphEvaluator
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import Graph, get_value, inline_and_canonicalize
from vbrefine_pymc.graph.interpreter import interpret_graph
from vbrefine_pymc.graph.rewriting import find_dependents

logger = logging.getLogger(__name__)


class RowsConfig(NamedTuple):
    # Rows. The independence check needs a proper subset of at least two, as an axis of length 1 broadcasts.
    min_row_count: int = 3
    # Rows in the independence check: a prime, so unlikely to equal another length in the model.
    checked_row_count: int = 11
    # Standard deviation of the check's offset from the initial point, whose zeros would hide a dependence.
    probe_scale: float = 0.1
    # Relative tolerance of the check, above float32 rounding.
    relative_tolerance: float = 1e-6
    # Evaluations to expect for a subset, which decides whether to compile (empirical).
    expected_evaluation_count: int = 1000
    # A longer integer vector is not taken for a shape: models rarely have this many axes.
    max_shape_length: int = 8


CONFIG = RowsConfig()


class SubsetDensity:
    """The log joint of some rows, weighted to estimate that of all. `layout` has only those rows' latents."""

    def __init__(self, layout: Layout, function: BatchFunction) -> None:
        self.layout, self._function = layout, function

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        log_densities, gradients = self._function(points)
        return (
            np.where(np.isfinite(log_densities), log_densities, -np.inf),
            np.where(np.isfinite(gradients), gradients, 0.0),
        )


class _SubsetGraph(NamedTuple):
    """The log joint for one subset size."""

    layout: Layout
    buffers: dict[Variable, Variable]  # the shared variable that holds the selected rows of each array
    evaluator: GraphEvaluator


class ModelRows:
    """Implements `vbrefine.target.rows.Rows`.

    The rows are the first axis of the longest observed variable or potential. Terms of other lengths are
    not subsampled.

    Raises:
        ModelError: The model has a discrete latent, no gradient or no rows, or its rows are not independent.
    """

    def __init__(self, context: ModelContext, has_gradient: bool) -> None:
        _validate_differentiable(context.layout, has_gradient)
        model, layout, self._context = context.model, context.layout, context
        self._variables = [*model.basic_RVs, *model.potentials]
        graph = context.extract_graph(model.logp(self._variables, sum=False)).with_static_shapes()
        self._inputs, self._terms = graph.inputs, inline_and_canonicalize(graph.outputs)

        offset = CONFIG.probe_scale * np.random.default_rng(0).standard_normal(layout.size)
        probe = dict(zip(self._inputs, layout.split(context.initial_point + offset).values(), strict=True))
        known_values = probe | graph.get_data_by_input()
        with np.errstate(all="ignore"):
            term_values = interpret_graph(self._terms, known_values)
        lengths = [len(term) if np.ndim(term) else 0 for term in term_values]
        self.row_count = self._count_rows(lengths)
        self._has_rows = [length == self.row_count for length in lengths]
        self.latents = {
            block.name: context.get_value_variable(block.name).name
            for block in layout.blocks
            if block.shape[:1] == (self.row_count,)
        }

        # A function of the data alone, such as `x - x.mean()`, is computed on all rows and then subsampled.
        self._varying_nodes, constants = _partition_graph(self._inputs, self._terms)
        self._constants = dict(zip(constants, interpret_graph(constants, known_values), strict=True))
        self._row_arrays = [
            key for key, value in self._constants.items() if self.row_count in np.shape(value)
        ]
        self._row_ranges = self._find_row_ranges()
        self._subset_graphs: dict[int, _SubsetGraph] = {}
        self._validate_independence(probe, term_values)
        logger.debug("The model has %d independent rows, with latents %r", self.row_count, list(self.latents))

    def subset(self, rows: Array) -> SubsetDensity:
        if len(rows) not in self._subset_graphs:
            self._subset_graphs[len(rows)] = self._build_subset_graph(len(rows))
        layout, buffers, evaluator = self._subset_graphs[len(rows)]
        for variable, buffer in buffers.items():
            buffer.set_value(self._select_rows(variable, rows), borrow=True)
        function = evaluator.bind(self._context.backend, CONFIG.expected_evaluation_count)
        return SubsetDensity(layout, function.run)

    @cached_property
    def data(self) -> dict[str, Array]:
        """The named arrays with rows on their first axis. Raises ModelError if such an array has no name."""
        model = self._context.model
        sources = list(ancestors(model.observed_RVs + model.potentials))
        arrays = {source.name: get_value(source) for source in model.data_vars if source in sources}
        for source in sources:
            is_unnamed = isinstance(source, Constant) and source.name not in arrays
            value = np.asarray(source.data if is_unnamed else ())
            if value.shape[:1] == (self.row_count,) and np.any(value != value[0]):
                raise ModelError(
                    f"An array of shape {value.shape} differs from row to row but has no name, so it "
                    "could not be given for new rows. Wrap it in pm.Data."
                )
        arrays = self._context.get_data()["observed_data"] | arrays
        return {name: values for name, values in arrays.items() if np.shape(values)[:1] == (self.row_count,)}

    def _count_rows(self, term_lengths: Sequence[int]) -> int:
        pairs, free_variables = zip(term_lengths, self._variables, strict=True), self._context.model.free_RVs
        row_count = max((length for length, variable in pairs if variable not in free_variables), default=0)
        if row_count < CONFIG.min_row_count:
            raise ModelError(
                "The model has no rows to subsample: it needs an observed variable with at least "
                f"{CONFIG.min_row_count} rows on its first axis, and the longest has {row_count}."
            )
        return row_count

    def _find_row_ranges(self) -> set[Variable]:
        """Find the row indices of a selection such as `p[arange(row_count), y]`."""
        return {
            index
            for node in self._varying_nodes
            if isinstance(node.op, AdvancedSubtensor)
            for index in node.inputs[1:]
            if np.array_equal(np.ravel(self._constants.get(index, ())), np.arange(self.row_count))
        }

    def _select_rows(self, variable: Variable, rows: Array) -> Array:
        value = self._constants[variable]
        indices = np.arange(len(rows)) if variable in self._row_ranges else rows
        return value.take(indices, axis=value.shape.index(self.row_count))

    def _build_subset_graph(self, subset_size: int) -> _SubsetGraph:
        resized = self._resize_graph(subset_size)
        buffers = {
            array: pytensor.shared(np.zeros([0] * array.ndim, array.dtype)) for array in self._row_arrays
        }
        total = sum(
            resized[term].sum() * np.float64(self.row_count / subset_size if has_rows else 1)
            for term, has_rows in zip(self._terms, self._has_rows, strict=True)
        )
        inputs = [resized[variable] for variable in self._inputs]
        pairs = zip(self._context.layout.blocks, inputs, strict=True)
        layout = Layout(replace(block, shape=variable.type.shape) for block, variable in pairs)
        graph = Graph(inputs, {resized[array]: buffer for array, buffer in buffers.items()}, [total])
        return _SubsetGraph(layout, buffers, GraphEvaluator(graph, layout, with_gradient=True))

    def _resize_graph(self, subset_size: int) -> dict[Variable, Variable]:
        """Map each variable to its counterpart in a copy of the graph with `subset_size` rows."""
        resized = {}
        for variable, block in zip(self._inputs, self._context.layout.blocks, strict=True):
            shape = (subset_size, *block.shape[1:]) if block.name in self.latents else block.shape
            resized[variable] = pt.tensor(dtype=variable.dtype, shape=shape)
        for variable in self._constants:
            resized[variable] = self._resize_constant(variable, subset_size)
        for node in self._varying_nodes:
            outputs = node.op.make_node(*(resized[variable] for variable in node.inputs)).outputs
            resized.update(zip(node.outputs, outputs, strict=True))
        return resized

    def _resize_constant(self, variable: Variable, subset_size: int) -> Variable:
        value = self._constants[variable]
        if variable in self._row_arrays:
            shape = self._select_rows(variable, np.zeros(subset_size, int)).shape
            return pt.tensor(dtype=variable.dtype, shape=shape)
        if _could_be_shape(value) and np.any(value == self.row_count):
            return pt.constant(np.where(value == self.row_count, np.int64(subset_size), value), dtype="int64")
        return variable if isinstance(variable, Constant) else variable.type.make_constant(value)

    def _evaluate_terms(self, point: dict[Variable, Array], rows: Array) -> list[Any]:
        """Return the unweighted terms at `point`, which has latents for all rows, in a graph of `rows`."""
        resized = self._resize_graph(len(rows))
        known_values = {resized[array]: self._select_rows(array, rows) for array in self._row_arrays}
        for (variable, value), block in zip(point.items(), self._context.layout.blocks, strict=True):
            known_values[resized[variable]] = value[rows] if block.name in self.latents else value
        with np.errstate(all="ignore"):
            return interpret_graph([resized[term] for term in self._terms], known_values)

    def _validate_independence(self, probe: dict[Variable, Array], term_values: Sequence[Any]) -> None:
        """Raise ModelError unless a few rows alone reproduce their `term_values` at the point `probe`."""
        subset_size = min(CONFIG.checked_row_count, self.row_count - 1)
        rows = np.random.default_rng(0).choice(self.row_count, subset_size, replace=False)
        names = [variable.name for variable in self._variables]
        try:
            subset_values = self._evaluate_terms(probe, rows)
            comparisons = zip(names, subset_values, term_values, self._has_rows, strict=True)
            coupled_names = [
                name
                for name, actual, full, has_rows in comparisons
                if not np.allclose(
                    actual, full[rows] if has_rows else full, rtol=CONFIG.relative_tolerance, equal_nan=True
                )
            ]
        except AssertionError, IndexError, TypeError, ValueError:  # an op needs the omitted rows
            coupled_names = [name for name, has_rows in zip(names, self._has_rows, strict=True) if has_rows]
        if coupled_names:
            raise ModelError(
                f"The log density of {', '.join(coupled_names)} couples the {self.row_count:,} rows, "
                "so it cannot be subsampled. Each row's term may depend only on that row and global "
                "variables."
            )


def _validate_differentiable(layout: Layout, has_gradient: bool) -> None:
    for block in layout.blocks:
        if block.is_discrete:
            raise ModelError(
                f"{block.name} is discrete, and a minibatch or amortised fit needs gradients. Marginalise it."
            )
    if not has_gradient:
        raise ModelError("The model has no gradient, which a minibatch or amortised fit needs.")


def _partition_graph(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Apply], list[Variable]]:
    """Return the nodes that depend on `inputs`, in order, and their operands and `outputs` that do not."""
    varying = find_dependents(outputs, inputs)
    nodes = [node for node in toposort(outputs) if node.outputs[0] in varying]
    operands = [*(operand for node in nodes for operand in node.inputs), *outputs]
    return nodes, list(dict.fromkeys(operand for operand in operands if operand not in varying))


def _could_be_shape(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind in "iu" and array.ndim <= 1 and array.size <= CONFIG.max_shape_length
