"""Partitions discrete elements into the connected components of their factor graph, and enumerates each.

Components share no value of any term, so the sum over all elements is a product of sums over components.
All components are enumerated at once, so the cost is that of the largest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vbrefine.arrays import Array, label_connected_components
from vbrefine.target.layout import Block
from vbrefine_pymc.analysis.dependence import ElementRanges

NO_COMPONENT = -1  # for a value of a term that reads no element


@dataclass(frozen=True, eq=False)
class Enumeration:
    """The joint states of `blocks`, whose elements are concatenated in that order.

    Attributes:
        blocks: Discrete variables with finite bounds.
        states: Shape (state, element). A component with fewer states than the largest repeats them.
        state_counts: The number of distinct states of each component.
        element_components: The component of each element.
        value_components: For each dependent term, by name, the component that each flattened value reads.
    """

    blocks: tuple[Block, ...]
    states: Array
    state_counts: Array
    element_components: Array
    value_components: dict[str, Array]

    def get_log_mask(self, state: int) -> Array:
        """Return -inf for each component in which `state` is a repetition, and zero for the others."""
        return np.where(state < self.state_counts, 0.0, -np.inf)


def enumerate_states(
    blocks: Sequence[Block], ranges: Mapping[str, Mapping[str, ElementRanges]], max_state_count: int
) -> Enumeration | None:
    """Return None if a component has over `max_state_count` states. `ranges` is by variable, then by term."""
    sizes = [block.size for block in blocks]
    element_components, value_components = _find_components(blocks, ranges)
    lower_bounds, upper_bounds = np.repeat([block.bounds for block in blocks], sizes, axis=0).T
    support_sizes = (upper_bounds - lower_bounds + 1).astype(int)
    log_sizes = np.log(support_sizes)
    log_counts = np.bincount(element_components, log_sizes)
    if log_counts.max() > np.log(max_state_count + 0.5):
        return None
    # A state is a mixed-radix number. An element's stride is the product of the sizes before it.
    order, log_strides = np.argsort(element_components, kind="stable"), np.empty(len(log_sizes))
    log_strides[order] = np.cumsum(log_sizes[order]) - log_sizes[order]
    log_strides -= (np.cumsum(log_counts) - log_counts)[element_components]
    strides, state_counts = (np.exp(logs).round().astype(int) for logs in (log_strides, log_counts))
    states = lower_bounds + np.arange(state_counts.max())[:, None] // strides % support_sizes
    return Enumeration(tuple(blocks), states, state_counts, element_components, value_components)


def _find_components(
    blocks: Sequence[Block], ranges: Mapping[str, Mapping[str, ElementRanges]]
) -> tuple[Array, dict[str, Array]]:
    """Return `element_components` and `value_components`. Components are numbered by their first element."""
    edges, first_elements, offset = [], dict[str, Array](), 0
    for block in blocks:
        for name, (lows, highs) in ranges[block.name].items():
            is_read = lows <= highs
            # A range joins each of its elements to the next.
            starts, stops = (np.bincount(ends[is_read], minlength=block.size) for ends in (lows, highs))
            joined = offset + np.flatnonzero(np.cumsum(starts - stops))
            # A value joins its range to the first element that it reads of an earlier variable.
            firsts = first_elements.setdefault(name, np.full(len(lows), NO_COMPONENT))
            np.copyto(firsts, offset + lows, where=is_read & (firsts == NO_COMPONENT))
            edges += [[joined, joined + 1], [firsts[is_read], offset + lows[is_read]]]
        offset += block.size
    labels = label_connected_components(np.hstack(edges), offset)
    return labels, {name: np.append(labels, NO_COMPONENT)[firsts] for name, firsts in first_elements.items()}
