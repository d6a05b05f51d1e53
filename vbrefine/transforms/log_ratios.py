"""Converts additive log ratios of a simplex to the centred ones of its unconstrained space (Aitchison 1982).

Against a category with much mass, the log ratios of the others are nearly independent. Centred log ratios are
not: one probability that nears zero moves them all.
"""

import math
from dataclasses import dataclass

import numpy as np

from vbrefine.arrays import Array
from vbrefine.protocols import Pullback


@dataclass(frozen=True, eq=False)
class LogRatios:
    """Each input is its category's log ratio. The reference's own input is that of the last category."""

    indices: Array  # (simplex, category - 1) flat indices
    references: Array  # (simplex,): the category in the denominator

    def forward(self, inputs: Array) -> tuple[Array, float, Pullback]:
        return self._centre_ratios(inputs), self._log_jacobian, self._centre_ratios  # the map is symmetric

    def inverse(self, outputs: Array) -> tuple[Array, float]:
        values, inputs = outputs[:, self.indices], outputs.copy()
        last = -values.sum(axis=-1, keepdims=True)
        references = np.take_along_axis(np.dstack([values, last]), self.references[None, :, None], axis=-1)
        inputs[:, self.indices] = np.where(self._is_reference, last, values) - references
        return inputs, self._log_jacobian

    def _centre_ratios(self, points: Array) -> Array:
        values, centred = points[:, self.indices], points.copy()
        means = values.sum(axis=-1, keepdims=True) / self._category_count
        centred[:, self.indices] = np.where(self._is_reference, 0, values) - means
        return centred

    @property
    def _category_count(self) -> int:
        return self.indices.shape[1] + 1

    @property
    def _is_reference(self) -> Array:
        return np.arange(self.indices.shape[1]) == self.references[:, None]

    @property
    def _log_jacobian(self) -> float:
        return -len(self.indices) * math.log(self._category_count)
