"""Runs PyTensor's `ScalarLoop` on whole arrays.

Such a loop is a series or a continued fraction with one state for each element. The gradients of `betainc`,
`gammainc` and `hyp2f1` with respect to their shape parameters consist of them.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from pytensor.scalar.loop import ScalarLoop

from vbrefine.arrays import Array

# An element whose state has a NaN after this many steps counts as not converged. It would otherwise take all
# the 100,000 steps that the incomplete gamma function allows, and delay the other elements for seconds.
MAX_STEPS_WITH_NAN = 200

# Maps the states and then the constants to the new states and, in a while loop, the stopping condition.
type LoopBody = Callable[..., Sequence[Any]]


def count_states(op: ScalarLoop) -> int:
    return op.nout - op.is_while


def find_running_elements(op: ScalarLoop, step_count: Any, step_limits: Any, outputs: Sequence[Any]) -> Any:
    """Return a mask of the elements that take another step. The arrays may be NumPy's or JAX's.

    Args:
        step_count: The number of steps taken.
        step_limits: The maximum number of steps of each element.
        outputs: Those of the last step.
    """
    is_running = step_count < step_limits
    if not op.is_while:
        return is_running
    has_nan = reduce(or_, (state != state for state in outputs[:-1]))
    return is_running & ~outputs[-1] & ~(has_nan & (step_count >= MAX_STEPS_WITH_NAN))


def run_scalar_loop(op: ScalarLoop, body: LoopBody, *inputs: Array) -> list[Array]:
    """Return the outputs of `op` for broadcast `inputs`. Each step computes only the unfinished elements."""
    shape, state_count = np.broadcast(*inputs).shape, count_states(op)
    step_limits, *operands = (np.broadcast_to(x, shape).ravel() for x in inputs)
    operands = [x.astype(inner.dtype, copy=False) for x, inner in zip(operands, op.inputs, strict=True)]
    outputs = [*operands[:state_count], *[np.zeros(len(step_limits), bool)] * op.is_while]
    constants, indices, step_count = operands[state_count:], np.arange(len(step_limits)), 0
    results = [output.copy() for output in outputs]
    while len(indices):
        is_running = find_running_elements(op, step_count, step_limits, outputs)
        if is_running.all():
            outputs = [*np.broadcast_arrays(indices, *body(*outputs[:state_count], *constants))[1:]]
            step_count += 1
            continue
        for result, output in zip(results, outputs, strict=True):
            result[indices] = output
        running = np.flatnonzero(is_running)
        indices, step_limits = indices[running], step_limits[running]
        outputs, constants = [x[running] for x in outputs], [x[running] for x in constants]
    return [result.reshape(shape) for result in results]
