"""Finds the sets of elements of a discrete variable that are conditionally independent given all others."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from vbrefine.arrays import Array
from vbrefine.target.layout import Block, Layout
from vbrefine.target.separation import Separable
from vbrefine_pymc.analysis.dependence import ElementRanges, find_element_ranges
from vbrefine_pymc.backends.evaluator import BatchFunction, GraphEvaluator
from vbrefine_pymc.cache import GraphCache
from vbrefine_pymc.context import TYPICAL_SAMPLE_SIZE, ModelContext
from vbrefine_pymc.graph.extraction import inline_and_canonicalize

logger = logging.getLogger(__name__)

MIN_SEPARABLE_SIZE = 8  # elements in a set; fewer are cheap to update one at a time (empirical)


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """A log joint as named, unsummed terms over the variables of `layout`.

    Attributes:
        context: The model and its data.
        layout: Its variables, or some of them.
        terms: By name. A free variable's name is that of its prior.
        graph_cache: For graphs that are derived from these terms.
    """

    context: ModelContext
    layout: Layout
    terms: Mapping[str, Variable]
    graph_cache: GraphCache

    @classmethod
    def from_context(cls, context: ModelContext) -> Self:
        return cls(context, context.layout, context.get_terms(), context.graph_cache)

    def find_dependent_terms(self, *names: str) -> tuple[str, ...]:
        """Return the names of the terms that depend on any of the free variables `names`."""
        values = set(map(self.context.get_value_variable, names))
        return tuple(name for name, term in self.terms.items() if not values.isdisjoint(ancestors([term])))

    def find_ranges(self, block: Block) -> dict[str, ElementRanges] | None:
        """Return the elements of `block` that each dependent term reads, or None if that is unknown."""
        # Rewriting dominates the cost, so one graph serves every discrete variable.
        blocks, names = self.layout.blocks, self.find_dependent_terms(block.name)
        all_names = self.find_dependent_terms(*(other.name for other in blocks if other.is_discrete))
        graph = self._get_evaluator(all_names).graph
        outputs = self.graph_cache.get_or_build(
            "canonical_terms", lambda: inline_and_canonicalize(graph.outputs)
        )
        values = self.context.layout.split(self.context.initial_point)
        ranges = find_element_ranges(
            [outputs[all_names.index(name)] for name in names],
            point={
                variable: values[other.name] for variable, other in zip(graph.inputs, blocks, strict=True)
            },
            data=graph.get_data_by_input(),
            latent=graph.inputs[blocks.index(block)],
        )
        return None if ranges is None else dict(zip(names, ranges, strict=True))

    def bind_terms(self, names: Sequence[str]) -> BatchFunction:
        """Return a function from flat points to the values of the terms `names`."""
        ordered_names = tuple(name for name in self.terms if name in names)  # so that graphs are shared
        evaluator = self._get_evaluator(ordered_names)
        function = evaluator.bind(self.context.auxiliary_backend, TYPICAL_SAMPLE_SIZE).run

        def compute_terms(points: Array) -> list[Array]:
            values = dict(zip(ordered_names, function(points), strict=True))
            return [values[name] for name in names]

        return compute_terms

    def _get_evaluator(self, names: tuple[str, ...]) -> GraphEvaluator:
        def build_evaluator() -> GraphEvaluator:
            outputs = [self.terms[name] for name in names]
            return GraphEvaluator(self.context.extract_graph(outputs, self.layout), self.layout)

        return self.graph_cache.get_or_build(("terms", names), build_evaluator)


def find_separable_sets(factor_graph: FactorGraph, block: Block) -> list[Separable]:
    """Colour the elements of `block` so that no value of a term reads two of one colour.

    If each value reads within w consecutive elements, the index modulo w is such a colour. A mixture's
    indicators have one colour, and a Markov chain has two. Returns no sets if they would be small.
    """
    if block.size < MIN_SEPARABLE_SIZE or (ranges := factor_graph.find_ranges(block)) is None:
        return []
    width = max((int(np.max(highs - lows, initial=0)) + 1 for lows, highs in ranges.values()), default=0)
    logger.debug("A value of a term reads within %d of the %d elements of %r", width, block.size, block.name)
    if not 0 < width * MIN_SEPARABLE_SIZE <= block.size:
        return []
    layout, compute_terms = factor_graph.layout, factor_graph.bind_terms(list(ranges))
    latent_indices = layout.get_indices(block.name) - layout.continuous_size

    def build_set(colour: int) -> Separable:
        members = latent_indices[colour::width]

        def find_members(lows: Array) -> Array:  # a value that reads no member may be assigned to any
            return np.minimum(-((colour - lows) // width), len(members) - 1)

        return Separable(members, compute_terms, [find_members(lows) for lows, _ in ranges.values()])

    return list(map(build_set, range(width)))
