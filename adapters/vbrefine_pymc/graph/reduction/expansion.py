"""Expands a sum over rows into monomials, so that each can be reduced by the data that it reads.

The expansion keeps the sum's value wherever that is finite. Elsewhere it may give NaN for an infinity.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Dot, Sum

from vbrefine.arrays import Array
from vbrefine_pymc.graph.matching import get_scalar_op_type, is_negative_infinity, is_square
from vbrefine_pymc.graph.reduction.rows import RowTracer, has_rows
from vbrefine_pymc.graph.signs import decide_comparison

# Terms visited in one expansion. It bounds the size of the result, since a graph's paths may be exponential.
MAX_TERM_COUNT = 1000


@dataclass(frozen=True, eq=False)
class Monomial:
    """The sum, over the rows in `mask` and all further axes, of the product of the other attributes.

    Attributes:
        constant: A number.
        coefficients: Scalar variables.
        guards: Scalar conditions. Unless all hold, the monomial is zero, whatever its factors are.
        mask: A boolean for each row, or None for all rows.
        weights: A number for each row, or None for ones.
        matrix: Data of shape (rows, columns) that multiply an `atom` with as many columns, or None.
        atom: The factor that depends on both the point and the row or column, or None.
        square: A residual and another factor, or None for 1, such that `atom` is residual ** 2 * factor.
        is_check: Whether `atom` or a coefficient is 0 or -inf, so that the weights do not apply.
    """

    constant: float = 1.0
    coefficients: tuple[Variable, ...] = ()
    guards: tuple[Variable, ...] = ()
    mask: Array | None = None
    weights: Array | None = None
    matrix: Array | None = None
    atom: Variable | None = None
    square: tuple[Variable, Variable | None] | None = None
    is_check: bool = False

    def scale(self, constant: float) -> Monomial:
        return replace(self, constant=self.constant * constant)

    def weight(self, weights: Array) -> Monomial:
        return replace(self, weights=weights if self.weights is None else self.weights * weights)

    def restrict(self, mask: Array) -> Monomial:
        mask = mask if self.mask is None else self.mask & mask
        return replace(self, mask=None if mask.all() else mask)

    def is_zero(self) -> bool:
        if self.weights is None:
            return not self.constant or (self.mask is not None and not self.mask.any())
        return not (self.constant and self.weights.any(where=True if self.mask is None else self.mask))

    def compute_weights(self, row_count: int) -> Array:
        """Return a weight for every row, which is zero outside the mask."""
        weights = np.broadcast_to(1.0, row_count) if self.weights is None else self.weights
        return weights if self.mask is None else np.where(self.mask, weights, 0.0)

    def apply_scalars(self, value: Any) -> Variable:
        """Return `value` times the constant and the coefficients, under the guards."""
        factors = [np.float64(self.constant)] if self.constant != 1 else []
        factors += [*self.coefficients, pt.as_tensor(value)]
        product = pt.mul(*factors) if len(factors) > 1 else factors[0]
        return pt.switch(reduce(pt.and_, self.guards), product, 0.0) if self.guards else product


type Pending = tuple[Variable, Monomial]  # a variable that remains to be expanded, and its multiplier


class Expander:
    """Expands variables whose first axis has the tracer's rows."""

    def __init__(self, tracer: RowTracer) -> None:
        self._graph, self._row_count = tracer.graph, tracer.row_count

    def expand(self, variable: Variable, multiplier: Monomial | None = None) -> list[Monomial]:
        """Return monomials whose total is the sum of `variable`, times `multiplier`."""
        monomials: list[Monomial] = []
        stack: list[Pending | Monomial] = [(variable, multiplier or Monomial())]
        for _ in range(MAX_TERM_COUNT):
            if not stack:
                return monomials
            item = stack.pop()
            if isinstance(item, Monomial):
                monomials += [] if item.is_zero() else [item]
            elif not item[1].is_zero():
                stack += self._expand_node(*item)
        raise NotImplementedError(f"the sum has over {MAX_TERM_COUNT} terms")

    def _expand_node(self, variable: Variable, multiplier: Monomial) -> Iterator[Pending | Monomial]:
        graph, node, scalar_op = self._graph, variable.owner, get_scalar_op_type(variable)
        if not has_rows(variable):
            yield self._multiply_by_scalar(multiplier, variable, power=1)
        elif not graph.is_varying(variable):
            values = self._get_row_values(variable)
            yield multiplier.weight(values if values.ndim == 1 else values.sum(axis=1, dtype=float))
        elif node is None or variable.dtype != "float64":
            yield replace(multiplier, atom=variable)
        elif scalar_op in (ps.Add, ps.Sub):
            for index, operand in enumerate(node.inputs):
                sign = -1 if scalar_op is ps.Sub and index else 1
                yield self._broadcast(operand, variable, multiplier.scale(sign))
        elif scalar_op is ps.Switch:
            yield from self._expand_switch(variable, multiplier)
        elif _get_powers(variable):
            yield self._expand_product(variable, multiplier)
        elif (type(node.op) is Sum and 0 not in node.op.axis) or (
            type(node.op) is DimShuffle and node.op.new_order[0] == 0
        ):
            yield node.inputs[0], multiplier
        elif type(node.op) is DimShuffle and type(getattr(node.inputs[0].owner, "op", None)) is Dot:
            left, right = node.inputs[0].owner.inputs  # the rows are its columns, as in `beta @ x.T`
            yield right.T.dot(left.T), multiplier
        elif type(node.op) is Dot and not graph.is_varying(node.inputs[0]):
            matrix = self._get_row_values(node.inputs[0]).reshape(self._row_count, -1)
            yield replace(multiplier, matrix=matrix, atom=node.inputs[1].sum(axis=1)[None])
        else:
            yield replace(multiplier, atom=variable)

    def _get_row_values(self, variable: Variable) -> Array:
        """Return the data as a vector, or as a matrix if a row has several values."""
        values = self._graph.get_value(variable)
        if len(values) != self._row_count:
            raise NotImplementedError(f"{variable} has {len(values)} rows, and the sum has {self._row_count}")
        if values.size > len(values):
            return values.reshape(len(values), -1)
        return values if values.ndim == 1 and values.dtype == float else values.ravel().astype(float)

    def _count_columns(self, variable: Variable) -> int:
        return 1 if variable.ndim < 2 else math.prod(self._graph.get_shape(variable)[1:])

    def _broadcast(self, operand: Variable, output: Variable, multiplier: Monomial) -> Pending:
        return operand, multiplier.scale(self._count_columns(output) / max(self._count_columns(operand), 1))

    def _multiply_by_scalar(self, multiplier: Monomial, variable: Variable, power: int) -> Monomial:
        """Multiply by the sum of `variable`, which has no rows, to the `power`."""
        if not self._graph.is_varying(variable):
            return multiplier.scale(self._graph.get_value(variable).sum(dtype=float) ** power)
        scalar = variable.astype("float64")
        scalar = scalar.squeeze() if all(variable.type.broadcastable) else scalar.sum()
        return replace(multiplier, coefficients=(*multiplier.coefficients, _build_product({scalar: power})))

    def _expand_product(self, variable: Variable, multiplier: Monomial) -> Pending | Monomial:
        """Move the scalars and the data of a product into the multiplier."""
        powers, stack = Counter[Variable](), [(variable, 1)]
        while stack:
            factor, power = stack.pop()
            operands = _get_powers(factor) if has_rows(factor) and self._graph.is_varying(factor) else []
            stack += [(operand, power * exponent) for operand, exponent in operands]
            if len(stack) + len(powers) > MAX_TERM_COUNT or abs(power) > MAX_TERM_COUNT:
                return replace(multiplier, atom=variable)
            if operands:
                multiplier = multiplier.scale((-1) ** power if get_scalar_op_type(factor) is ps.Neg else 1)
            elif all(factor.type.broadcastable):
                multiplier = self._multiply_by_scalar(multiplier, factor, power)
            elif not self._graph.is_varying(factor) and self._count_columns(factor) == 1:
                values = self._get_row_values(factor)
                multiplier = multiplier.weight(values if power == 1 else values**power)
            else:
                powers[factor] += power
        return self._expand_factors(variable, multiplier, powers)

    def _expand_factors(
        self, product: Variable, multiplier: Monomial, powers: dict[Variable, int]
    ) -> Pending | Monomial:
        if not powers:
            return multiplier
        if list(powers.values()) == [1]:
            return self._broadcast(*powers, product, multiplier)  # type: ignore[call-arg, arg-type]
        if product.ndim == 2 and list(powers.values()) == [1, 1]:
            data, atom = sorted(powers, key=self._graph.is_varying)
            has_all_columns = self._count_columns(atom) == self._count_columns(data)
            if has_rows(data) and has_all_columns and not self._graph.is_varying(data):
                return replace(multiplier, matrix=self._get_row_values(data), atom=atom)
        atom, square = _build_product(powers), None
        residual = next((x for x, power in powers.items() if power == 2), None)
        if product.ndim == 1 and residual is not None:
            others = {x: power for x, power in powers.items() if x is not residual}
            square = residual, _build_product(others) if others else None
        return replace(multiplier, atom=atom, square=square)

    def _expand_switch(self, variable: Variable, multiplier: Monomial) -> Iterator[Pending | Monomial]:
        condition, *branches = variable.owner.inputs

        def select_branch(index: int, multiplier: Monomial) -> Pending:
            return self._broadcast(branches[index], variable, multiplier)

        # The conjuncts that are data select rows. In the other rows the condition is false.
        conditions = []
        for conjunct in _iterate_conjuncts(condition, through_reductions=False):
            if self._graph.is_varying(conjunct) or self._count_columns(conjunct) > 1:
                conditions.append(conjunct)
                continue
            mask = np.broadcast_to(self._graph.get_value(conjunct).ravel() != 0, self._row_count)
            yield select_branch(1, multiplier.restrict(~mask))
            multiplier = multiplier.restrict(mask)
        if multiplier.is_zero():
            return
        if not conditions:
            yield select_branch(0, multiplier)
            return
        condition = reduce(pt.and_, (x if x.dtype == "bool" else pt.neq(x, 0) for x in conditions))
        cases = [condition, ~condition]
        for index in (0, 1):
            if is_negative_infinity(branches[1 - index]):
                yield select_branch(index, multiplier)
                yield from self._build_checks(cases[index], multiplier)
                return
        if all(condition.type.broadcastable):
            for index, case in enumerate(cases):
                yield select_branch(index, replace(multiplier, guards=(*multiplier.guards, case.squeeze())))
            return
        # A condition that differs between rows is not distributed, since a factor of a branch need not be
        # finite in the rows that select the other. In x * log(y), which PyMC writes as a switch that applies
        # only where x is zero, both branches vanish.
        if any(self.expand(*select_branch(index, multiplier)) for index in (0, 1)):
            yield replace(multiplier, atom=variable)

    def _build_checks(self, condition: Variable, multiplier: Monomial) -> Iterator[Monomial]:
        """Yield monomials that are -inf if `condition` fails, and otherwise zero."""
        is_scalar = all(condition.type.broadcastable)
        check = Monomial(guards=multiplier.guards, mask=None if is_scalar else multiplier.mask, is_check=True)
        for conjunct in _iterate_conjuncts(condition, through_reductions=is_scalar):
            if self._graph.is_varying(conjunct):
                if conjunct.owner and decide_comparison(conjunct.owner):
                    continue
            elif self._graph.get_value(conjunct).all():
                continue
            penalty = pt.switch(conjunct, np.float64(0), np.float64(-np.inf))
            if conjunct.type.shape[:1] == (self._row_count,) or (has_rows(conjunct) and not is_scalar):
                yield replace(check, atom=penalty)
            else:
                yield replace(check, coefficients=(penalty.sum(),))


def _get_powers(variable: Variable) -> list[tuple[Variable, int]]:
    """Return the operands and exponents of which `variable` is the product, up to its sign, if it is one."""
    scalar_op = get_scalar_op_type(variable)
    if scalar_op is None or variable.dtype != "float64":
        return []
    operands = variable.owner.inputs
    if is_square(variable):
        return [(operands[0], 2)]
    exponents = {ps.Mul: [1] * len(operands), ps.TrueDiv: [1, -1], ps.Neg: [1], ps.Reciprocal: [-1]}
    return list(zip(operands, exponents.get(scalar_op, ()), strict=False))


def _build_product(powers: dict[Variable, int]) -> Variable:
    def multiply(sign: int) -> Any:
        exponents = {x.astype("float64"): sign * power for x, power in powers.items() if sign * power > 0}
        factors = [x if power == 1 else x**power for x, power in exponents.items()]
        return reduce(pt.mul, factors) if factors else None

    numerator, denominator = multiply(1), multiply(-1)
    if any(power == 0 for power in powers.values()):
        raise NotImplementedError("a factor cancels")
    return numerator if denominator is None else (1.0 if numerator is None else numerator) / denominator


def _iterate_conjuncts(condition: Variable, through_reductions: bool) -> Iterator[Variable]:
    """Yield conditions whose conjunction is `condition` or, with `through_reductions`, `condition.all()`."""
    stack = [condition]
    while stack:
        variable = stack.pop()
        is_conjunction = get_scalar_op_type(variable) in (ps.AND, ps.Mul) or (
            through_reductions and variable.owner and type(variable.owner.op) in (All, MakeVector, DimShuffle)
        )
        if is_conjunction and all(x.dtype == "bool" for x in variable.owner.inputs):
            stack += variable.owner.inputs
        else:
            yield variable
