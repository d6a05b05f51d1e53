"""Splits the free variables into latents and hyperparameters, and cuts the graph at the predictors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable

from vbrefine_pymc.analysis.latent.operators import (
    get_factor_indices,
    get_read_indices,
    get_scalar_op,
    get_summand_indices,
)
from vbrefine_pymc.graph.extraction import Graph, inline_graphs
from vbrefine_pymc.graph.matching import is_negative_infinity
from vbrefine_pymc.graph.rewriting import copy_node, iterate_nodes, rebuild_graph


class PartitionConfig(NamedTuple):
    """The values are empirical."""

    max_hyperparameter_count: int = 16  # they are fitted without gradients
    max_variable_count: int = 100  # each costs one pass over the graph
    # A variable up to this size is a latent only if it is added to the others, as an intercept is.
    max_small_size: int = 4


PARTITION = PartitionConfig()


class Degree(IntEnum):
    """How a value depends on the free variables."""

    CONSTANT = 0
    HYPER = 1  # on hyperparameters alone
    AFFINE = 2  # in the latents, given the hyperparameters
    NONLINEAR = 3


class Classification(NamedTuple):
    degrees: dict[Variable, Degree]  # constants are omitted
    curved_nodes: set[Apply]  # those with a second derivative in the inputs that depend on the latents


@dataclass(frozen=True)
class Partition:
    """A log joint, cut where its affine part ends.

    Attributes:
        nodes: In topological order.
        curvature_inputs: The latent-dependent values from which a curved node is computed.
        predictors: The affine values that the rest of the graph reads.
    """

    output: Variable
    nodes: list[Apply]
    latents: list[Variable]
    hyperparameters: list[Variable]
    degrees: dict[Variable, Degree]
    curved_nodes: set[Apply]
    curvature_inputs: set[Variable]
    predictors: list[Variable]

    def get_degree(self, variable: Variable) -> Degree:
        return self.degrees.get(variable, Degree.CONSTANT)

    def is_traced(self, variable: Variable) -> bool:
        """Return whether `variable` is a latent, a predictor or lies between them."""
        is_affine = self.get_degree(variable) == Degree.AFFINE
        return is_affine and (variable in self.curvature_inputs or variable.owner is None)


def partition_graph(graph: Graph) -> Partition:
    """Make each variable a latent, largest first, unless that makes the graph less linear in the others."""
    if len(graph.inputs) > PARTITION.max_variable_count:
        raise NotImplementedError(f"there are over {PARTITION.max_variable_count} free variables")
    (output,) = remove_support_checks(graph).outputs
    nodes, sizes = list(iterate_nodes([output])), {x: int(np.prod(x.type.shape)) for x in graph.inputs}
    largest, *others = sorted(graph.inputs, key=lambda variable: -sizes[variable])
    latents, hyperparameter_count = [largest], 0
    current = _classify_nodes(nodes, graph.inputs, latents)
    for variable in others:
        proposed = _classify_nodes(nodes, graph.inputs, [*latents, variable])
        if _is_latent(current, proposed, sizes[variable]):
            latents, current = [*latents, variable], proposed
            continue
        hyperparameter_count += sizes[variable]
        if hyperparameter_count > PARTITION.max_hyperparameter_count:
            raise NotImplementedError(
                f"{variable.name} exceeds the limit of {PARTITION.max_hyperparameter_count} hyperparameters"
            )
    partition = Partition(
        output,
        nodes,
        [variable for variable in graph.inputs if variable in latents],
        [variable for variable in graph.inputs if variable not in latents],
        *current,
        _find_curvature_inputs(nodes, current),
        [],
    )
    readers = (node for node in nodes if not any(map(partition.is_traced, node.outputs)))
    operands = (node.inputs[index] for node in readers for index in get_read_indices(node))
    partition.predictors.extend(dict.fromkeys(filter(partition.is_traced, operands)))
    return partition


def remove_support_checks(graph: Graph) -> Graph:
    """Return the graph with each density's formula applied outside its support too."""
    return replace(
        graph, outputs=rebuild_graph(inline_graphs(graph.outputs), transform=_remove_support_check)
    )


def _remove_support_check(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Predictors are displaced independently, which may violate a constraint such as a zero sum."""
    if isinstance(get_scalar_op(node), ps.Switch):
        for branch, other in (inputs[1:], inputs[:0:-1]):
            if is_negative_infinity(other):
                if branch.type == node.outputs[0].type:
                    return [branch]
                return [pt.switch(pt.ones_like(inputs[0]), branch, pt.zeros_like(other))]
    return copy_node(node, inputs)


def _classify_nodes(
    nodes: list[Apply], inputs: Sequence[Variable], latents: list[Variable]
) -> Classification:
    degrees = dict.fromkeys(inputs, Degree.HYPER) | dict.fromkeys(latents, Degree.AFFINE)
    curved_nodes = set()
    for node in nodes:
        by_input = {
            index: degrees[node.inputs[index]]
            for index in get_read_indices(node)
            if node.inputs[index] in degrees
        }
        if not by_input:
            continue
        degree = max(by_input.values())
        if degree >= Degree.AFFINE:
            varying = [index for index in by_input if by_input[index] >= Degree.AFFINE]
            is_product = len(varying) == 1 and varying[0] in get_factor_indices(node)
            is_sum = set(by_input) <= set(get_summand_indices(node))
            is_differentiable = all(map(_is_float, node.outputs))
            if not (is_differentiable and (is_product or is_sum)):
                degree = Degree.NONLINEAR
                if is_differentiable and not isinstance(get_scalar_op(node), ps.Switch):
                    curved_nodes.add(node)
        degrees |= dict.fromkeys(node.outputs, degree)
    return Classification(degrees, curved_nodes)


def _is_float(variable: Variable) -> bool:
    return "float" in getattr(variable.type, "dtype", "")


def _is_latent(current: Classification, proposed: Classification, size: int) -> bool:
    """Return whether to add a variable of `size` elements, given the classifications without and with it."""
    before, after = current.degrees, proposed.degrees
    for node in proposed.curved_nodes - current.curved_nodes:
        is_noise_field = size > PARTITION.max_hyperparameter_count and _scales_residuals(node, before)
        if before[node.outputs[0]] >= Degree.AFFINE and not is_noise_field:  # it multiplies the latents
            return False
    if size > PARTITION.max_hyperparameter_count:
        return True
    affine = [variable for variable, degree in before.items() if degree == Degree.AFFINE]
    if any(after[variable] != Degree.AFFINE for variable in affine):
        return False
    operands = (operand for variable in affine if variable.owner for operand in variable.owner.inputs)
    return size > PARTITION.max_small_size or any(before.get(x) != after.get(x) for x in operands)


def _scales_residuals(node: Apply, degrees: dict[Variable, Degree]) -> bool:
    """Return whether `node` divides a difference from data, which keeps its divisor out of any funnel."""
    difference = node.inputs[0].owner
    return (
        isinstance(get_scalar_op(node), ps.TrueDiv)
        and difference is not None
        and isinstance(get_scalar_op(difference), ps.Add | ps.Sub)
        and any(x not in degrees and not all(x.type.broadcastable) for x in difference.inputs)
    )


def _find_curvature_inputs(nodes: list[Apply], classification: Classification) -> set[Variable]:
    degrees, found = classification.degrees, set[Variable]()
    for node in reversed(nodes):
        if node in classification.curved_nodes or not found.isdisjoint(node.outputs):
            operands = (node.inputs[index] for index in get_read_indices(node))
            found.update(x for x in operands if _is_float(x) and degrees.get(x, 0) >= Degree.AFFINE)
    return found
