"""Static estimates of the time that an op takes in NumPy. Decisions use them instead of timings."""

import math
from collections.abc import Sequence
from typing import Any

from pytensor.graph import Apply
from pytensor.scalar.loop import ScalarLoop

from vbrefine_pymc.graph.inner_graphs import unwrap_op

# Nanoseconds per element, by op class name; empirical. Any other op costs 1, as an addition does.
OP_COST_NS = {
    "Exp": 5,
    "Log": 5,
    "Log1p": 10,
    "Softplus": 18,
    "Sigmoid": 8,
    "Pow": 2,
    "Tanh": 5,
    "GammaLn": 20,
    "Psi": 20,
    **dict.fromkeys(("Softmax", "LogSoftmax", "LogSumExp", "LogAddExp", "XLogY", "XLog1PY"), 12),
    **dict.fromkeys(("BetaInc", "GammaInc", "GammaIncC", "Hyp2F1"), 200),
    # These usually return a view.
    **dict.fromkeys(("DimShuffle", "Subtensor", "SpecifyShape", "Reshape", "Alloc"), 0),
}
MULTIPLY_ADDS_PER_NS = 8  # in a BLAS matrix product; empirical
# The mean over all elements, including those that skip the loop because they take another branch; empirical.
TYPICAL_LOOP_STEP_COUNT = 5
EIGENDECOMPOSITION_COST_NS = 100  # per element, in a matrix of some tens of rows; empirical


def count_loop_nodes(op: Any) -> int:
    """Return the size of the body of a scalar loop, or 0 for any other op."""
    op = unwrap_op(op)
    return len(op.fgraph.apply_nodes) if isinstance(op, ScalarLoop) else 0


def estimate_cost_ns(op: Any, input_shapes: Sequence[Sequence[int]], output_shape: Sequence[int]) -> float:
    """Estimate the nanoseconds that `op` takes at one point. `output_shape` is that of its first output."""
    op, output_size = unwrap_op(op), math.prod(output_shape)
    max_size = max([output_size, *map(math.prod, input_shapes)])
    if isinstance(op, ScalarLoop):
        return max_size * TYPICAL_LOOP_STEP_COUNT * count_loop_nodes(op)
    match type(op).__name__:
        case "Cholesky":
            return output_size * (1 + output_shape[-1] / 6 / MULTIPLY_ADDS_PER_NS)
        case "Eigh" | "Eigvalsh":
            return max_size * (EIGENDECOMPOSITION_COST_NS + output_shape[-1])
        case "Dot":
            return output_size * input_shapes[0][-1] / MULTIPLY_ADDS_PER_NS
        case "Convolve1d":
            return output_size * min(shape[-1] for shape in input_shapes[:2])
        case name:
            return max_size * OP_COST_NS.get(name, 1)


def estimate_node_cost_ns(node: Apply, unknown_length: int) -> float:
    """`estimate_cost_ns` for the static shapes of `node`, with `unknown_length` for the other lengths."""
    *input_shapes, output_shape = (
        [unknown_length if length is None else length for length in getattr(x.type, "shape", ())]
        for x in (*node.inputs, node.outputs[0])
    )
    return estimate_cost_ns(node.op, input_shapes, output_shape)
