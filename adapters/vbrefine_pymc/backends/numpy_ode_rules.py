"""The NumPy rule for `pm.ode.DifferentialEquation`.

It calls the op's solver, LSODA, on the op's system: the states and their forward sensitivities. Only the
right-hand side differs. PyMC's has two scans and several Python layers, and this one is a single native call.
"""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.ode import DifferentialEquation
from pytensor.graph import Apply, Variable

from vbrefine.arrays import Array
from vbrefine_pymc.backends.numpy_rules import RULES, Step, StepWithCost, make_pointwise_step
from vbrefine_pymc.compat import compile_native_function, get_traced_ode_system
from vbrefine_pymc.graph.extraction import find_shared_variables
from vbrefine_pymc.graph.interpreter import FLAGS_LOCK, interpret_graph
from vbrefine_pymc.graph.rewriting import rebuild_graph, use_float64

SOLVE_COST_NS = 5e5  # a few hundred calls of the right-hand side; empirical
TRACE_TOLERANCE = 1e-10  # relative; far above the rounding error of another order of operations
SYSTEM_CACHE_SIZE = 4  # equations; it only bounds the memory used


@RULES.register(DifferentialEquation, props=("func", "times", "n_states", "n_theta", "t0"))
def _make_ode_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    from scipy.integrate import ODEintWarning, odeint

    # A failed solve gives NaN below. `catch_warnings` is not thread-safe, so this filter is for this module.
    warnings.filterwarnings("ignore", category=ODEintWarning, module=__name__)
    state_count, times = op.n_states, np.array([op.t0, *op.times], float)
    if (len(examples[0]), len(examples[1])) != (state_count, op.n_theta):
        raise ValueError(f"The ODE requires {state_count} initial states and {op.n_theta} parameters.")
    compute_derivatives = _compile_system(op, get_traced_ode_system(op)[1])
    initial_sensitivities = np.eye(state_count, state_count + op.n_theta)

    def solve(initial_states: Array, parameters: Array) -> list[Array]:
        initial = np.concatenate([initial_states, initial_sensitivities.ravel()])
        arguments = (np.concatenate([initial_states, parameters], dtype=float),)
        solution, report = odeint(compute_derivatives, initial, times, arguments, full_output=True)
        if report["message"] != "Integration successful.":  # the remaining rows are uninitialised
            solution[:] = np.nan
        states, sensitivities = solution[1:, :state_count], solution[1:, state_count:]
        return [states, sensitivities.reshape(-1, *initial_sensitivities.shape)]

    return StepWithCost(make_pointwise_step(solve), SOLVE_COST_NS)


@lru_cache(SYSTEM_CACHE_SIZE)
def _compile_system(op: Any, _traced: Variable) -> Callable[[Array, float, Array], Array]:
    """Return the derivative of the states and their sensitivities. `_traced` distinguishes equal ops."""
    state_count, column_count = op.n_states, op.n_states + op.n_theta
    states, time, parameters, augmented = (
        pt.tensor(dtype="float64", shape=shape)
        for shape in [(state_count,), (), (column_count,), (state_count * (1 + column_count),)]
    )
    with use_float64():
        derivatives = pt.atleast_1d(pt.as_tensor(op.func(states, time, parameters[state_count:])))
        _validate_trace(op, [states, time, parameters], derivatives)
        by_state, by_parameter = pt.jacobian(
            derivatives, [states, parameters], disconnected_inputs="ignore", vectorize=True
        )
        sensitivities = augmented[state_count:].reshape((state_count, column_count))
        # For a few states, Numba's call to BLAS would take longer to compile and to run than this sum.
        product = (by_state[:, :, None] * sensitivities).sum(axis=1)
        output = pt.concatenate([derivatives, (product + by_parameter).ravel()])
    (output,) = rebuild_graph([output], {states: augmented[:state_count]})
    with FLAGS_LOCK:
        function = compile_native_function([augmented, time, parameters], [output])
    return lambda values, time, parameters: function(values, np.array(time), parameters)[0]


def _validate_trace(op: Any, inputs: list[Variable], derivatives: Variable) -> None:
    """Decline if `op.func` reads a shared variable, or a closure that has changed since `op` was created."""
    if find_shared_variables([derivatives]):
        raise NotImplementedError("the right-hand side of the ODE reads a shared variable")
    rng = np.random.default_rng(0)
    probe = [np.asarray(rng.random(variable.type.shape)) for variable in inputs]
    actual, expected = (
        interpret_graph([output], dict(zip(variables, probe, strict=True)))[0]
        for variables, output in [(inputs, derivatives), get_traced_ode_system(op)]
    )
    if not np.allclose(actual, expected, rtol=TRACE_TOLERANCE, atol=0):
        raise NotImplementedError("the right-hand side of the ODE differs from the one that PyMC traced")
