"""Marginalises a mixture's indicator at a batch of nearby points, by matrix products.

The logit of component k for a row is `weights[point, k] @ features[:, row]`, where the features depend only
on the data, and the weights only on the parameters.
"""

import logging
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array, log_sum_exp, split_into_slices
from vbrefine.conjugate.algebra.tables import (
    Contraction,
    Table,
    apply_elementwise,
    get_axis_lengths,
    plan_contraction,
)
from vbrefine.conjugate.joint import LogJoint
from vbrefine.conjugate.quadrature import Quadrature
from vbrefine.conjugate.terms import MomentsByLatent, Operand, Term
from vbrefine.threads import map_on_cores

logger = logging.getLogger(__name__)

FEATURE_AXIS = ""  # a label that no latent can have


class MarginalizationConfig(NamedTuple):
    # Limits on the feature matrix: features per row (empirical), and total elements (256 MiB).
    max_feature_count: int = 512
    max_element_count: int = 2**25
    # Rows in one task, and logits computed at once, so that both stay in the CPU cache.
    chunk_row_count: int = 4096
    chunk_element_count: int = 2**16
    # Likelihood ratios multiplied before one logarithm. The product overflows if they average over e**44.
    product_length: int = 16


MARGINALIZATION_CONFIG = MarginalizationConfig()


class MixtureLikelihood:
    """The marginal log likelihood of one mixture, summed over its rows."""

    def __init__(self, terms: Sequence[_SeparatedTerm], component_count: int) -> None:
        self._terms, self._component_count = terms, component_count
        features = np.vstack([term.compute_features() for term in terms])
        # Features that are the same in every row are merged into one intercept.
        is_constant = np.ptp(features, axis=1) == 0
        varying_columns = np.eye(len(is_constant))[:, ~is_constant]
        self._merge_matrix = np.column_stack([is_constant * features[:, 0], varying_columns])
        self._features = np.vstack([np.ones(features.shape[1]), features[~is_constant]])
        self._quadrature = Quadrature.from_features(self._features)

    @classmethod
    def from_joint(cls, joint: LogJoint, name: str) -> Self | None:
        """Separate the terms of the indicator `name`.

        Returns None if a parameter varies by row, or the feature matrix would be too large.
        """
        config, latent, occurrences = MARGINALIZATION_CONFIG, joint.latents[name], joint.occurrences[name]
        is_matrix = all(
            operand.index is None and len(operand.template.axes) == 2 for _, operand in occurrences
        )
        if len(latent.values) < 2 or not is_matrix:
            return None
        terms = [_SeparatedTerm(term, operand) for term, operand in occurrences]
        feature_count = sum(term.feature_count for term in terms)
        max_feature_count = min(config.max_feature_count, config.max_element_count / latent.size)
        is_separable = all(term.is_separable for term in terms)
        logger.debug(
            "Batched marginalisation of %r: separable=%s, %d features, limit %d",
            name,
            is_separable,
            feature_count,
            max_feature_count,
        )
        return cls(terms, len(latent.values)) if is_separable and feature_count <= max_feature_count else None

    def compute_log_likelihoods(self, statistics_by_point: Sequence[MomentsByLatent]) -> Array:
        """Return one total for each point. Those far from the first point may overflow to infinity."""
        weights = np.array(
            [
                np.hstack([term.compute_weights(statistics) for term in self._terms])
                for statistics in statistics_by_point
            ]
        )
        weights = weights @ self._merge_matrix
        if self._quadrature is None or (rule := self._quadrature.select_rule(weights)) is None:
            return self._sum_over_rows(weights)
        node_features, node_weights = rule

        def sum_over_nodes(points: slice) -> Array:
            return log_sum_exp(weights[points] @ node_features, axis=1) @ node_weights

        chunk_size = MARGINALIZATION_CONFIG.chunk_element_count // (self._component_count * len(node_weights))
        return np.concatenate(map_on_cores(sum_over_nodes, split_into_slices(len(weights), chunk_size)))

    def _sum_over_rows(self, weights: Array) -> Array:
        """Compute each row's log-sum-exp relative to its most probable component at the first point.

        That saves an exponential and a maximum, and leaves sums near one, which can be multiplied together
        before their logarithm is taken.
        """
        reference_components = (weights[0] @ self._features).argmax(axis=0)
        totals, tasks = np.zeros(len(weights)), []
        for component in range(self._component_count):
            features = self._features.compress(reference_components == component, axis=1)
            totals += weights[:, component] @ features.sum(axis=1)
            contrasts = np.delete(weights, component, axis=1) - weights[:, [component]]
            chunks = split_into_slices(features.shape[1], MARGINALIZATION_CONFIG.chunk_row_count)
            tasks += [(contrasts, features[:, rows]) for rows in chunks]
        return totals + np.sum(map_on_cores(lambda task: _sum_log1p_odds(*task), tasks), axis=0)


def _sum_log1p_odds(contrasts: Array, features: Array) -> Array:
    """For each point, sum log(1 + the odds against the reference component) over the rows.

    Args:
        contrasts: Weights minus the reference's, of shape (points, other components, features).
        features: Shape (features, rows).
    """
    config = MARGINALIZATION_CONFIG
    (point_count, contrast_count, feature_count), row_count = contrasts.shape, features.shape[1]
    totals, features = np.empty(point_count), np.ascontiguousarray(features)
    grouped_count = row_count // config.product_length * config.product_length
    for points in split_into_slices(point_count, config.chunk_element_count // (contrast_count * row_count)):
        log_odds = contrasts[points].reshape(-1, feature_count) @ features
        sums = np.exp(log_odds, out=log_odds).reshape(-1, contrast_count, row_count).sum(axis=1, initial=1)
        products = sums[:, :grouped_count].reshape(len(sums), config.product_length, -1).prod(axis=1)
        totals[points] = np.log(products).sum(axis=1) + np.log(sums[:, grouped_count:]).sum(axis=1)
    return totals


class _SeparatedTerm:
    """One term's contribution to the logits, as weights times features. Valid only if `is_separable`."""

    def __init__(self, term: Term, indicator: Operand) -> None:
        component_axis, row_axis = indicator.template.axes
        component_count, row_count = indicator.template.values.shape
        self._row_axis = row_axis
        self._row_constants = [
            Table(np.ones(row_count), (row_axis,)),
            *(table for table in term.constants if row_axis in table.axes),
        ]
        self._component_axis = component_axis
        self._other_constants = [
            Table(np.ones(component_count), (component_axis,)),
            *(table for table in term.constants if row_axis not in table.axes),
        ]
        self._parameters = [operand for operand in term.operands if operand is not indicator]
        self._feature_lengths = get_axis_lengths(self._row_constants)
        del self._feature_lengths[row_axis]
        self.is_separable = not any(row_axis in operand.template.axes for operand in self._parameters)
        self.feature_count = math.prod(self._feature_lengths.values())

    def compute_features(self) -> Array:
        """Return an array of shape (features, rows)."""
        product = apply_elementwise(lambda *values: math.prod(values), *self._row_constants)
        return product.align_axes((*self._feature_lengths, self._row_axis)).reshape(self.feature_count, -1)

    def compute_weights(self, statistics: MomentsByLatent) -> Array:
        """Return an array of shape (components, features)."""
        return self._contract_weights([operand.gather_moments(statistics) for operand in self._parameters])

    @cached_property
    def _contract_weights(self) -> Contraction:
        # A one-hot selector flattens the feature axes, which may include the component axis itself.
        lengths = self._feature_lengths
        one_hot = np.eye(self.feature_count).reshape(self.feature_count, *lengths.values())
        constants = [*self._other_constants, Table(one_hot, (FEATURE_AXIS, *lengths))]
        templates = (operand.template for operand in self._parameters)
        contract = plan_contraction([*constants, *templates], (self._component_axis, FEATURE_AXIS))
        return lambda parameters: contract([*(table.values for table in constants), *parameters])
