"""Evaluates a PyTensor graph symbolically, on the expressions of `vbrefine.conjugate.algebra`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cast
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Shape, Shape_i

from vbrefine.conjugate.algebra import functions
from vbrefine.conjugate.algebra.expressions import Expression, NotConjugateError, apply_to_constants
from vbrefine_pymc.capabilities.conjugacy.indexing import apply_indexing, apply_rearrangement
from vbrefine_pymc.graph.elementwise import get_elementwise_function
from vbrefine_pymc.graph.inner_graphs import get_core_op, unwrap_op
from vbrefine_pymc.graph.interpreter import interpret_graph

# Ops that return their first input. Their assertions are still checked by the model's density.
IDENTITY_OPS = {
    "Assert",
    "CheckAndRaise",
    "CheckParameterValue",
    "DeepCopyOp",
    "ScalarFromTensor",
    "SpecifyAssumptions",
    "SpecifyShape",
    "TensorFromScalar",
    "ViewOp",
}


class ExpressionInterpreter:
    """Evaluates each variable once: to an `Expression` if it depends on a latent, and to an array otherwise.

    Args:
        examples: A numeric value for every input of the graph, from which shapes and constants are computed.
        values: The array or expression of each input. `set_value` adds those that are missing.
    """

    def __init__(self, examples: Mapping[Variable, Any], values: Mapping[Variable, Any]) -> None:
        self._examples, self._values = dict(examples), dict(values)
        self._inputs = set(examples)

    def set_value(self, variable: Variable, value: Expression) -> None:
        self._values[variable] = value

    def find_latent_names(self, variables: Sequence[Variable]) -> set[str]:
        """Return the names of the latents on which `variables` depend directly."""
        inputs = self._inputs.intersection(ancestors(variables, blockers=self._inputs))
        return {source.name for source in inputs if isinstance(self._values[source], Expression)}

    def evaluate_example(self, variable: Variable) -> Any:
        return interpret_graph([variable], self._examples)[0]

    def evaluate_expression(self, variable: Variable) -> Expression:
        return Expression.from_value(self.evaluate_variable(variable))

    def evaluate_variable(self, variable: Variable) -> Any:
        """Return an expression or an array. Raises NotConjugateError if a latent reaches an unknown op."""
        if variable not in self._values:
            self._values[variable] = self._compute_value(variable)
        return self._values[variable]

    def _compute_value(self, variable: Variable) -> Any:
        node = variable.owner
        if node is None or isinstance(node.op, Shape | Shape_i):
            return self.evaluate_example(variable)
        if type(node.op).__name__ in IDENTITY_OPS:
            return self.evaluate_variable(node.inputs[0])
        if isinstance(node.op, Elemwise) and type(node.op.scalar_op).__name__ == "Second":
            value = self.evaluate_variable(node.inputs[1])  # the first input only supplies a shape
            if isinstance(value, Expression):
                return value.broadcast(np.shape(self.evaluate_example(node.inputs[0])))
            return self.evaluate_example(variable)
        inputs = [self.evaluate_variable(operand) for operand in node.inputs]
        if not any(isinstance(value, Expression) for value in inputs):
            return self.evaluate_example(variable)
        if isinstance(node.op, OpFromGraph):
            return self._evaluate_inner_graph(variable, inputs)
        apply_op = _apply_elementwise if isinstance(node.op, Elemwise) else _apply_structural
        if (result := apply_op(node, inputs)) is None:
            raise _make_unsupported_op_error(node, inputs)
        return result

    def _evaluate_inner_graph(self, variable: Variable, inputs: list[Any]) -> Any:
        node = variable.owner
        examples = dict(zip(node.op.inner_inputs, map(self.evaluate_example, node.inputs), strict=True))
        interpreter = ExpressionInterpreter(examples, dict(zip(node.op.inner_inputs, inputs, strict=True)))
        return interpreter.evaluate_variable(node.op.inner_outputs[variable.index])


def _make_unsupported_op_error(node: Apply, inputs: list[Any]) -> NotConjugateError:
    op = unwrap_op(node.op)
    expressions = [value for value in inputs if isinstance(value, Expression)]
    continuous_latents = set().union(*(expression.continuous_latents for expression in expressions))
    latents = continuous_latents or expressions[0].discrete_indices
    return NotConjugateError((latent.name for latent in latents), f"it passes through {type(op).__name__}")


def _apply_subtraction(left: Expression, right: Expression) -> Expression:
    if _get_scalar(left) == 1:
        return functions.complement(right).broadcast(left.shape)
    return left - right


def _apply_power(base: Expression, exponent: Expression) -> Expression | None:
    scalar = _get_scalar(exponent)
    return None if scalar is None else functions.power(base, scalar).broadcast(exponent.shape)


def _apply_switch(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    is_true = apply_to_constants(
        lambda values: values != 0, condition, reason="it is the condition of a switch"
    )
    return functions.select_option(is_true, [if_false, if_true])


def _get_scalar(value: Expression) -> float | None:
    """Return the value of a constant expression whose elements are all equal, or None."""
    if value.continuous_latents or value.discrete_indices or (table := value.to_table("").squeeze()).axes:
        return None
    return float(table.values)


ELEMENTWISE_RULES: dict[str, Callable[..., Expression | None]] = {
    "Abs": functions.absolute,
    "Add": lambda *terms: reduce(operator.add, terms),
    "Identity": lambda value: value,
    "Log": functions.log,
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Neg": operator.neg,
    "Pow": _apply_power,
    "Reciprocal": lambda value: functions.power(value, -1),
    "Sign": lambda value: value * functions.power(functions.absolute(value), -1),
    "Sqr": Expression.square,
    "Sqrt": lambda value: functions.power(value, 0.5),
    "Sub": _apply_subtraction,
    "Switch": _apply_switch,
    "TrueDiv": lambda left, right: left * functions.power(right, -1),
}


def _apply_elementwise(node: Apply, inputs: list[Any]) -> Expression | None:
    op, arguments = node.op.scalar_op, [Expression.from_value(value) for value in inputs]
    if not any(argument.continuous_latents for argument in arguments):
        function = get_elementwise_function(node) or np.vectorize(op.impl)

        def apply_in_graph_dtypes(*values: Any) -> Any:
            cast = (value.astype(operand.dtype) for value, operand in zip(values, node.inputs, strict=True))
            return np.asarray(function(*cast), node.outputs[0].dtype)

        return apply_to_constants(apply_in_graph_dtypes, *arguments, reason="")
    if isinstance(op, Cast) and "float" in node.outputs[0].dtype:
        return arguments[0]
    rule = ELEMENTWISE_RULES.get(type(op).__name__)
    return rule(*arguments) if rule else None


def _apply_structural(node: Apply, inputs: list[Any]) -> Expression | None:
    op, ndim = get_core_op(node.op), getattr(node.inputs[0], "ndim", 0)
    if isinstance(node.op, DimShuffle):
        return inputs[0].transpose([None if axis == "x" else axis - ndim for axis in op.new_order])
    if isinstance(node.op, Sum):
        return inputs[0].sum(*(axis % ndim - ndim for axis in (range(ndim) if op.axis is None else op.axis)))
    if isinstance(op, Dot):
        return functions.matmul(*map(Expression.from_value, inputs))
    if type(op).__name__ == "MatrixInverse":
        return functions.inverse(inputs[0])
    return apply_indexing(node, inputs) or apply_rearrangement(node, inputs)
