"""Marginalises discrete latents by enumeration, and recovers them by sampling their exact conditionals.

An indicator is a bounded discrete variable whose elements fall into small, conditionally independent
components, alone or with those of other indicators. Its sum factorises, so the cost is linear in its size.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace

from vbrefine.arrays import Array, normalize_log_weights, split_into_slices
from vbrefine.protocols import Differentiable
from vbrefine.target.layout import Block, Layout
from vbrefine.target.separation import Separable
from vbrefine_pymc.analysis.enumeration import NO_COMPONENT, Enumeration, enumerate_states
from vbrefine_pymc.analysis.log_joint import build_angle_windows
from vbrefine_pymc.cache import GraphCache
from vbrefine_pymc.capabilities.childless import build_validity_term, is_childless, sample_childless
from vbrefine_pymc.capabilities.jacobians import build_log_jacobian
from vbrefine_pymc.capabilities.separation import FactorGraph
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import Graph

logger = logging.getLogger(__name__)

MAX_STATE_COUNT = 32  # of one component; the graph has a copy of its terms for each (empirical)
MIN_INDICATOR_SIZE = 16  # elements in all; q's discrete factors are accurate enough for fewer (empirical)
CHUNK_COORDINATES = 2**18  # coordinates of the full points that are sampled at once, to bound memory

type DrawKey = tuple[bytes, int]  # a point's bytes, and the number of identical points before it


@dataclass(frozen=True, eq=False)
class EmbeddedJacobian:
    """A log Jacobian of the full model, on points that have only the coordinates `retained_indices`."""

    jacobian: Differentiable
    template: Array  # a full point, for the indicators' values, which no transform reads
    retained_indices: Array

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        full_points = np.tile(self.template, (len(points), 1))
        full_points[:, self.retained_indices] = points
        return self.jacobian.evaluate(full_points)


def marginalize_indicators(context: ModelContext) -> MarginalModel | None:
    """Return the model without its indicators and childless latents, or None if all or none would remain."""
    factor_graph = FactorGraph.from_context(context)
    childless = [block for block in context.layout.blocks if is_childless(factor_graph, block)]
    if childless:
        names = tuple(block.name for block in childless)
        validity_terms = context.graph_cache.get_or_build(
            ("validity", names), lambda: {name: build_validity_term(context, name) for name in names}
        )
        graph_cache = context.graph_cache.get_or_build(("without", names), GraphCache)
        factor_graph = replace(
            factor_graph, terms=context.get_terms() | validity_terms, graph_cache=graph_cache
        )
    enumerations = _select_indicators(factor_graph, childless)
    blocks = [*childless, *(block for enumeration in enumerations for block in enumeration.blocks)]
    if not 0 < len(blocks) < len(context.layout.blocks):
        return None
    logger.debug("Marginalising %r", [block.name for block in blocks])
    return MarginalModel(factor_graph, enumerations, childless)


def _select_indicators(factor_graph: FactorGraph, childless: Sequence[Block]) -> list[Enumeration]:
    """Add variables greedily, the largest first. Those that share a term are in one enumeration."""
    retained = [block for block in factor_graph.layout.blocks if block not in childless]
    # A scalar selects between whole models, so that its sum would make the other variables multimodal.
    candidates = [
        block
        for block in retained
        if block.shape and block.bounds and 0 < np.ptp(block.bounds) < MAX_STATE_COUNT
    ]
    if sum(block.size for block in candidates) < MIN_INDICATOR_SIZE:
        return []
    ranges = {block.name: found for block in candidates if (found := factor_graph.find_ranges(block))}
    pending = sorted((block for block in candidates if block.name in ranges), key=lambda block: -block.size)
    retained_names, enumerations = {block.name for block in retained}, list[Enumeration]()

    def is_in_no_other_prior(block: Block) -> bool:  # its sum would make that prior multimodal
        return retained_names.intersection(ranges[block.name]) <= {block.name}

    while (block := next(filter(is_in_no_other_prior, pending), None)) is not None:
        pending.remove(block)
        linked = [
            other for other in enumerations if other.value_components.keys() & ranges[block.name].keys()
        ]
        blocks = [*(other for enumeration in linked for other in enumeration.blocks), block]
        if (merged := enumerate_states(blocks, ranges, MAX_STATE_COUNT)) is None:
            logger.debug("Not marginalising %r: it would need over %d states", block.name, MAX_STATE_COUNT)
            continue
        enumerations = [*(other for other in enumerations if other not in linked), merged]
        retained_names.remove(block.name)
    return enumerations


class MarginalModel:
    """A model's log joint summed over some discrete latents. It is a `graph_target.LogJointProvider`.

    Args:
        factor_graph: The terms over all variables, in which those of `childless` are already summed.
        enumerations: The indicators.
        childless: The latents on which no other term depends.

    Attributes:
        layout: The layout of the remaining variables.
        retained_indices: The index in a full point of each coordinate of `layout`.
    """

    def __init__(
        self, factor_graph: FactorGraph, enumerations: Sequence[Enumeration], childless: Sequence[Block]
    ) -> None:
        self._factor_graph, self._enumerations, self._childless = factor_graph, enumerations, childless
        self._context = context = factor_graph.context
        blocks = [*childless, *(block for enumeration in enumerations for block in enumeration.blocks)]
        self.layout = Layout(block for block in context.layout.blocks if block not in blocks)
        self.retained_indices = _get_flat_indices(context.layout, self.layout.blocks)
        self._marginalized_indices = _get_flat_indices(context.layout, blocks)
        self._draws: dict[DrawKey, Array] = {}  # checks and stages complete the same points repeatedly
        self.backend, self.data_cache = context.backend, GraphCache()
        self.graph_cache = _get_graph_cache(factor_graph.graph_cache, enumerations)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_marginal_model, (self._context,)

    def get_factor_graph(self) -> FactorGraph:
        """Return the terms of the marginal density."""
        terms = self.graph_cache.get_or_build("marginal_terms", self._build_terms)
        return FactorGraph(self._context, self.layout, terms, self.graph_cache)

    def extract_log_joint(self) -> Graph:
        def build_graph() -> Graph:
            terms = (*self.get_factor_graph().terms.values(), *build_angle_windows(self._context.model))
            return self._context.extract_graph([sum(map(pt.sum, terms))], self.layout)

        return self.graph_cache.get_or_build("extracted", build_graph)

    def build_log_jacobian(self, names: Sequence[str]) -> Differentiable | None:
        jacobian = build_log_jacobian(self._context, names)
        if jacobian is None:
            return None
        return EmbeddedJacobian(jacobian, self._context.initial_point, self.retained_indices)

    def complete_points(self, points: Array) -> Array:
        """Return full points, with the indicators drawn from their conditional given each of `points`.

        Each draw is seeded by its `DrawKey`, so it is reproducible, and repeated points get separate draws.
        """
        repeat_counters = defaultdict[bytes, Iterator[int]](itertools.count)
        keys = [(data, next(repeat_counters[data])) for data in map(np.ndarray.tobytes, points)]
        new_keys, full_size = [key for key in keys if key not in self._draws], self._context.layout.size
        for chunk in split_into_slices(len(new_keys), CHUNK_COORDINATES // full_size):
            self._draws |= zip(new_keys[chunk], self._sample_latents(new_keys[chunk]), strict=True)
        full_points = np.empty((len(points), full_size))
        full_points[:, self.retained_indices] = points
        full_points[:, self._marginalized_indices] = [self._draws[key] for key in keys]
        return full_points

    def _build_terms(self) -> dict[str, Variable]:
        terms = dict(self._factor_graph.terms)
        for enumeration in self._enumerations:
            dependent_terms = {name: terms.pop(name) for name in enumeration.value_components}
            terms |= _build_marginal_terms(self._context, enumeration, dependent_terms)
        return terms

    @cached_property
    def _component_densities(self) -> list[Separable]:
        """For each enumeration, the sum of its terms by component. The first element stands for each."""
        return [
            Separable(
                np.unique(enumeration.element_components, return_index=True)[1],
                self._factor_graph.bind_terms(list(enumeration.value_components)),
                [np.maximum(components, 0) for components in enumeration.value_components.values()],
            )
            for enumeration in self._enumerations
        ]

    def _sample_latents(self, keys: Sequence[DrawKey]) -> Array:
        """Return values of shape (key, marginalised element), in the smallest type that holds them."""
        layout, full_points = self._context.layout, np.tile(self._context.initial_point, (len(keys), 1))
        full_points[:, self.retained_indices] = [np.frombuffer(data) for data, _ in keys]
        generators = [
            np.random.default_rng(np.frombuffer(data + repeat.to_bytes(4), np.uint32))
            for data, repeat in keys
        ]
        for enumeration, density in zip(self._enumerations, self._component_densities, strict=True):
            columns = _get_flat_indices(layout, enumeration.blocks)
            component_count = len(enumeration.state_counts)
            log_densities = np.empty((len(enumeration.states), len(keys), component_count))
            for state, values in enumerate(enumeration.states):
                full_points[:, columns] = values
                log_densities[state] = density.compute_element_log_densities(full_points)
                log_densities[state] += enumeration.get_log_mask(state)
            uniforms = np.array([generator.random(component_count) for generator in generators])
            cdf = normalize_log_weights(log_densities, axis=0).cumsum(axis=0)
            states = np.sum(uniforms >= cdf[:-1], axis=0)[:, enumeration.element_components]
            full_points[:, columns] = enumeration.states[states, np.arange(len(columns))]
        for block in self._childless:
            sample_childless(self._context, block, full_points, generators)
        values = full_points[:, self._marginalized_indices]
        return values.astype(np.min_scalar_type(-int(np.abs(values).max(initial=0)) - 1))


def _get_flat_indices(layout: Layout, blocks: Sequence[Block]) -> Array:
    return np.concatenate([layout.get_indices(block.name) for block in blocks])


def _get_graph_cache(parent: GraphCache, enumerations: Sequence[Enumeration]) -> GraphCache:
    """The components are constants in the graph and may depend on the data. So cache only one set."""
    caches = parent.get_or_build("marginal", dict[Hashable, GraphCache])
    key = tuple(
        (
            enumeration.blocks,
            enumeration.element_components.tobytes(),
            *map(np.ndarray.tobytes, enumeration.value_components.values()),
        )
        for enumeration in enumerations
    )
    if key not in caches:
        caches.clear()
    return caches.setdefault(key, GraphCache())


def _build_marginal_terms(
    context: ModelContext, enumeration: Enumeration, terms: Mapping[str, Variable]
) -> dict[str, Variable]:
    """Return the terms that replace `terms`.

    One has each component's log density, summed over its states. The others have the values that read no
    component.
    """
    blocks, log_densities, marginal_terms = enumeration.blocks, [], dict[str, Variable]()
    variables = [context.get_value_variable(block.name) for block in blocks]
    for state, values in enumerate(enumeration.states):
        by_block = np.split(values, np.cumsum([block.size for block in blocks])[:-1])
        constants = {
            variable: pt.constant(value.reshape(block.shape).astype(variable.dtype))
            for variable, block, value in zip(variables, blocks, by_block, strict=True)
        }
        sums = [mask] if np.any(mask := enumeration.get_log_mask(state)) else []
        for name, term in zip(
            terms, graph_replace(list(terms.values()), constants, strict=False), strict=True
        ):
            components = enumeration.value_components[name]
            if not (is_read := components != NO_COMPONENT).all():
                marginal_terms.setdefault(name, term.ravel()[np.flatnonzero(~is_read)])
                term, components = term.ravel()[np.flatnonzero(is_read)], components[is_read]
            sums.append(_sum_by_component(term, components, len(mask)))
        log_densities.append(sum(sums))
    # A variable's name cannot contain "/", so this name is new.
    return marginal_terms | {f"{blocks[0].name}/marginal": _build_log_sum_exp(log_densities)}


def _sum_by_component(term: Variable, components: Array, component_count: int) -> Variable:
    """Return a segment sum of the flattened `term`. Equal, ordered segments need no scatter."""
    values, segment_length = term.ravel(), len(components) // component_count
    if not np.array_equal(components, np.arange(component_count).repeat(segment_length)):
        return pt.zeros(component_count)[components].inc(values)
    return values if segment_length == 1 else values.reshape((component_count, segment_length)).sum(axis=1)


def _build_log_sum_exp(log_densities: Sequence[Variable]) -> Variable:
    """A NaN counts as zero density, for that state of that component only."""
    log_densities = [pt.switch(pt.isnan(term), -np.inf, term) for term in log_densities]
    maximum = disconnected_grad(reduce(pt.maximum, log_densities))
    return maximum + pt.log(sum(pt.exp(term - maximum) for term in log_densities))


@lru_cache(1)
def _restore_marginal_model(context: ModelContext) -> MarginalModel | None:
    return marginalize_indicators(context)
