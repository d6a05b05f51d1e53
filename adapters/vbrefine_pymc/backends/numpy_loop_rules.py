"""Batched NumPy rules for the ops that repeat an inner graph. Each binds a `NumPyProgram` of its own."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import Apply, Variable
from pytensor.scan.op import Scan

from vbrefine.arrays import Array
from vbrefine_pymc.backends.numpy_program import ExecutionPlan
from vbrefine_pymc.backends.numpy_rules import RULES, Step, StepWithCost, require_fixed
from vbrefine_pymc.compat import copy_inner_graph
from vbrefine_pymc.graph.digest import hash_value
from vbrefine_pymc.graph.extraction import inline_and_canonicalize, inline_graphs
from vbrefine_pymc.graph.reduction.tiles import TiledSum
from vbrefine_pymc.graph.rewriting import iterate_nodes

# What one NumPy call costs each point of a fit's typical batch. In a scan these calls dominate. Empirical.
CALL_COST_NS = 150
LOOP_CALL_COUNT = 4  # equivalent to the bookkeeping of one iteration; empirical
# Iterations times inner nodes; empirical. A longer scan is compiled, and NumPy only evaluates a few points.
MAX_SIMPLIFIED_SCAN_SIZE = 10_000
MAX_SCAN_SIZE = 100_000  # beyond which even those take longer than a compilation
INNER_GRAPH_CACHE_SIZE = 16  # scans; it only bounds the memory used


class _Buffer(NamedTuple):
    """An output of a scan. Iteration t reads and writes its rows at t plus these offsets."""

    read_offsets: Sequence[int]
    write_offsets: Sequence[int]


@RULES.register(TiledSum)
def _make_tiled_sum_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    """Runs a program of its own on each tile. The tile's data are among its inputs, so it is bound once."""
    shared_count = len(op.shared_inputs)
    plan = ExecutionPlan([*op.shared_inputs, *op.tile_inputs], inline_and_canonicalize(op.summands))
    program = plan.bind({}, [*examples[:shared_count], *(tiles[0] for tiles in examples[shared_count:])])

    def sum_tiles(*inputs: Array) -> Array | list[Array]:
        totals = op.sum_tiles(program, inputs)
        return totals if len(totals) > 1 else totals[0]

    return StepWithCost(sum_tiles, program.cost_ns * len(examples[-1]), program.max_array_size)


@RULES.register(Scan)
def _make_scan_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    """Loops in Python, over a program for one iteration at all points."""
    info, buffers = op.info, _describe_buffers(op.info)
    state_end, invariant_start = 1 + info.n_seqs + len(info.tap_array), len(examples) - info.n_non_seqs
    if info.as_while or info.n_untraced_sit_sot:
        raise NotImplementedError(f"{op} has a stopping condition or a random generator")
    require_fixed(node, [is_varying[0], *is_varying[state_end:invariant_start]])
    iteration_count, is_invariant_varying = examples[0].item(), is_varying[invariant_start:]
    node_count = sum(1 for _ in iterate_nodes(op.inner_outputs))
    if iteration_count * node_count > MAX_SCAN_SIZE:
        raise NotImplementedError(
            f"{op} is too long: it has {iteration_count} iterations of {node_count} ops"
        )
    lengths = [*map(len, examples[1 + info.n_seqs : state_end])]
    lengths += [length.item() for length in examples[state_end:invariant_start]]
    # PyTensor pads a longer buffer with zeros, and reuses the rows of a shorter one.
    if iteration_count < 1 or lengths != [
        iteration_count + max(*reads, *writes, 0) for reads, writes in buffers
    ]:
        raise NotImplementedError(f"{op} has buffers of lengths {lengths} for {iteration_count} iterations")
    if any(len(sequence) < iteration_count for sequence in examples[1 : 1 + info.n_seqs]):
        raise ValueError(f"{op} has a sequence that is shorter than its {iteration_count} iterations.")
    # The arrays are the sequences, then the buffers.
    reads = [(index, 0) for index in range(info.n_seqs)]
    reads += [
        (index, offset) for index, each in enumerate(buffers, info.n_seqs) for offset in each.read_offsets
    ]
    writes = [
        (index, offset) for index, each in enumerate(buffers, info.n_seqs) for offset in each.write_offsets
    ]

    is_simplified = iteration_count * node_count <= MAX_SIMPLIFIED_SCAN_SIZE
    inner_inputs, inner_outputs = _get_inner_graph(op, is_simplified, hash_value(op))
    invariants = dict(zip(inner_inputs[len(reads) :], examples[invariant_start:], strict=True))
    varying = [*compress(invariants, is_invariant_varying)]
    program = ExecutionPlan([*inner_inputs[: len(reads)], *varying], inner_outputs).bind(
        {variable: value[..., 0] for variable, value in invariants.items() if variable not in varying},
        [*(examples[1 + index][offset] for index, offset in reads), *map(invariants.__getitem__, varying)],
    )
    if program.failure_masks:  # the scan would have to fail as a whole
        raise NotImplementedError(f"{op} has an inner op that can fail")

    def run_scan(*inputs: Array) -> Array | list[Array]:
        point_count = max(x.shape[-1] for x in inputs)
        arrays: list[list[Any]] = [[*_broadcast_points(x, point_count)] for x in inputs[1:state_end]]
        arrays += [[None] * iteration_count for _ in range(info.n_nit_sot)]
        arguments = [*compress(inputs[invariant_start:], is_invariant_varying)]
        for iteration in range(iteration_count):
            results = program(*[arrays[index][iteration + offset] for index, offset in reads], *arguments)
            for (index, offset), result in zip(writes, results, strict=True):
                arrays[index][iteration + offset] = _broadcast_points(result, point_count)
        outputs = [
            np.array(rows, y.dtype) for rows, y in zip(arrays[info.n_seqs :], node.outputs, strict=True)
        ]
        return outputs if len(outputs) > 1 else outputs[0]

    call_cost_ns = CALL_COST_NS * (len(program.instructions) + LOOP_CALL_COUNT)
    max_array_size = max(program.max_array_size, *(example.size for example in examples[:state_end]))
    return StepWithCost(run_scan, iteration_count * (program.cost_ns + call_cost_ns), max_array_size)


def _describe_buffers(info: Any) -> list[_Buffer]:
    """A state is written at tap zero, except in a gradient's scan. An output that is no state is not read."""
    state_count = info.n_mit_sot + info.n_sit_sot
    buffers = [
        _Buffer([tap - min(read_taps) for tap in read_taps], [tap - min(read_taps) for tap in write_taps])
        for read_taps, write_taps in zip(
            info.tap_array, [*info.mit_mot_out_slices, *[[0]] * state_count], strict=True
        )
    ]
    return buffers + [_Buffer([], [0])] * info.n_nit_sot


@lru_cache(INNER_GRAPH_CACHE_SIZE)
def _get_inner_graph(op: Any, is_simplified: bool, _digest: bytes) -> tuple[list[Variable], list[Variable]]:
    """`_digest` changes if the array of an inner constant is modified in place."""
    inputs, outputs = copy_inner_graph(op)
    return inputs, inline_and_canonicalize(outputs) if is_simplified else inline_graphs(outputs)


def _broadcast_points(values: Array, point_count: int) -> Array:
    return values if values.shape[-1] == point_count else values.repeat(point_count, axis=-1)
