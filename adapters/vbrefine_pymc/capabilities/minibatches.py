"""Unbiased estimates of the log density from random rows, as in stochastic variational inference.

See Hoffman, Blei, Wang and Paisley (2013). Models with a latent for each row are not supported here.
"""

import logging
from dataclasses import dataclass
from typing import Any

from vbrefine.arrays import Rng
from vbrefine.errors import ModelError
from vbrefine_pymc.analysis.validation import find_minibatches
from vbrefine_pymc.capabilities.rows import ModelRows, SubsetDensity
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.interpreter import interpret_graph

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelBatches:
    """Implements `vbrefine.target.rows.Batches`, sampling rows uniformly with replacement."""

    rows: ModelRows
    batch_size: int

    @property
    def row_count(self) -> int:
        return self.rows.row_count

    def draw(self, size: int, rng: Rng) -> SubsetDensity:
        return self.rows.subset(rng.integers(self.row_count, size=size))


def build_minibatches(
    context: ModelContext, batch_size: int | None, has_gradient: bool
) -> ModelBatches | None:
    """Return minibatches of `batch_size` rows, by default the size of the model's `pm.Minibatch`.

    If the model cannot be subsampled, returns None if `batch_size` is None, and raises ModelError otherwise.
    """
    try:
        rows = context.data_cache.get_or_build("rows", lambda: ModelRows(context, has_gradient))
        if rows.latents:
            raise ModelError(
                f"{next(iter(rows.latents))} has a value for every row, so a minibatch would leave most "
                "of it unfitted. Use family='amortized', or leave out batch_size."
            )
    except ModelError as error:
        if batch_size is not None:
            raise
        logger.debug("Fitting on all rows in spite of pm.Minibatch: %r", error)
        return None
    return ModelBatches(rows, batch_size or _find_declared_batch_size(context.source))


def _find_declared_batch_size(model: Any) -> int:
    batches = find_minibatches(model)
    return max(batch.type.shape[0] or len(interpret_graph([batch], {})[0]) for batch in batches)
