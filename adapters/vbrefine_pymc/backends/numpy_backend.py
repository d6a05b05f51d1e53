"""The NumPy back end: runs a `NumPyProgram` on flat points, in chunks that fit the CPU cache."""

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.traversal import graph_inputs

import vbrefine_pymc.backends.numpy_loop_rules  # noqa: F401  (it registers rules that need `numpy_program`)
from vbrefine.arrays import Array, split_into_slices
from vbrefine.errors import ModelError
from vbrefine.threads import map_on_cores
from vbrefine_pymc.backends.numpy_program import ExecutionPlan, NumPyProgram
from vbrefine_pymc.backends.specification import BatchFunction, FunctionSpecification
from vbrefine_pymc.graph.assertions import lift_checks
from vbrefine_pymc.graph.extraction import Graph, get_value, inline_and_canonicalize, inline_graphs
from vbrefine_pymc.graph.interpreter import interpret_graph


class ChunkConfig(NamedTuple):
    """How a batch is split into chunks. The values are empirical."""

    # Elements in a chunk's largest intermediate array: 256 KiB of float64, about the size of an L2 cache.
    target_array_size: int = 2**15
    # Fewer points per chunk would not amortise the Python overhead of each step.
    min_point_count: int = 16
    # From this many elements per point, a chunk has `large_array_point_count` points, to limit memory.
    large_array_size: int = 2**17
    large_array_point_count: int = 8
    # The estimated cost of a batch above which threads save more than their overhead.
    min_parallel_cost_ns: float = 5e6


CONFIG = ChunkConfig()


class NumPyBackend:
    """Builds the gradient graph on construction, and so raises if an op has no gradient."""

    def __init__(self, specification: FunctionSpecification) -> None:
        self._specification = specification
        self._checked = lift_checks(specification.graph, all_checks=False)  # the rules check the rest
        self._outputs = specification.build_outputs(self._checked)

    def bind_program(self, is_simplified: bool = True) -> NumPyProgram:
        """Return the program for the current data. For a few points, simplifying it costs more than it saves.

        Raises:
            NotImplementedError: An op has no NumPy rule.
            ModelError: The data have an invalid index or shape.
        """
        graph = self._specification.graph
        try:
            if not is_simplified:
                with suppress(NotImplementedError):  # simplification may remove the op
                    return self._unsimplified_plan.bind(graph.get_data_by_input())
            return self._plan.bind(graph.get_data_by_input())
        except (ValueError, IndexError, AssertionError) as error:
            _raise_data_error(graph, error)
            raise

    def make_function(self, program: NumPyProgram) -> BatchFunction:
        run_chunk, chunk_size = self._make_chunk_function(program), _compute_chunk_size(program)

        def run_batch(points: Array) -> list[Array]:
            if len(points) <= chunk_size:
                return run_chunk(points)
            map_chunks = map_on_cores if program.cost_ns * len(points) > CONFIG.min_parallel_cost_ns else map
            results = map_chunks(
                lambda rows: run_chunk(points[rows]), split_into_slices(len(points), chunk_size)
            )
            return [np.concatenate(chunks) for chunks in zip(*results, strict=True)]

        return self._specification.add_status_handling(run_batch, self._checked)

    def _make_chunk_function(self, program: NumPyProgram) -> BatchFunction:
        """Convert between flat, batch-first points and the batch-last blocks of `program`."""
        layout, with_gradient = self._specification.layout, self._specification.with_gradient
        continuous_count = self._specification.continuous_block_count
        gradient_end = 1 + continuous_count
        blocks = [(layout.slices[block.name], block.shape) for block in layout.blocks]
        continuous_blocks = blocks[:continuous_count]
        discrete_blocks = list(zip(blocks, self._is_input_read, strict=True))[continuous_count:]

        def run_chunk(points: Array) -> list[Array]:
            point_count = len(points)
            coordinates = np.ascontiguousarray(points.T[: layout.continuous_size], float)
            inputs: list[Any] = [
                coordinates[indices].reshape(*shape, point_count) for indices, shape in continuous_blocks
            ]
            # An unread block is not converted: it may have an element for every row of the data.
            for (indices, shape), is_read in discrete_blocks:
                inputs.append(
                    points.T[indices].astype(int, order="C").reshape(*shape, point_count) if is_read else None
                )
            outputs = [
                output if output.shape[-1] == point_count else output.repeat(point_count, axis=-1)
                for output in program(*inputs)
            ]
            if with_gradient:
                gradients = [output.reshape(-1, point_count) for output in outputs[1:gradient_end]]
                return [outputs[0], np.concatenate(gradients).T, *outputs[gradient_end:]]
            return [output.transpose(-1, *range(output.ndim - 1)) for output in outputs]

        return run_chunk

    @cached_property
    def _plan(self) -> ExecutionPlan:
        return ExecutionPlan(self._specification.graph.inputs, inline_and_canonicalize(self._outputs))

    @cached_property
    def _unsimplified_plan(self) -> ExecutionPlan:
        return ExecutionPlan(self._specification.graph.inputs, inline_graphs(self._outputs))

    @cached_property
    def _is_input_read(self) -> list[bool]:
        read_inputs = set(graph_inputs(self._outputs))
        return [variable in read_inputs for variable in self._specification.graph.inputs]


def _compute_chunk_size(program: NumPyProgram) -> int:
    """Return the number of points per chunk."""
    if program.max_array_size >= CONFIG.large_array_size:
        return CONFIG.large_array_point_count
    return max(CONFIG.min_point_count, CONFIG.target_array_size // program.max_array_size)


def _raise_data_error(graph: Graph, error: Exception) -> None:
    """Raise a ModelError that explains `error`, unless no check fails and no data have a name."""
    checked, statuses = lift_checks(graph, all_checks=True), []
    values = graph.get_data_by_input() | {x: np.zeros(x.type.shape, x.dtype) for x in graph.inputs}
    with suppress(ValueError, IndexError), np.errstate(all="ignore"):
        statuses = interpret_graph(checked.graph.outputs[len(graph.outputs) :], values)
    checked.raise_data_error(statuses)
    named_data = (source for source in graph.data.values() if source.name)
    shapes = ", ".join(sorted(f"{source.name} {get_value(source).shape}" for source in named_data))
    if shapes:
        raise ModelError(f"The data do not fit the model. Their shapes are {shapes}. {error}") from error
