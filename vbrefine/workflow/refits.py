"""Refits a model without some of its observations, starting from the fit to all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.batch.driver import start_batch
from vbrefine.batch.jobs import Outcome, is_interrupted
from vbrefine.inference.driver import CallArguments
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsHoldingOut, SupportsLogLikelihood, require_capability
from vbrefine.workflow.flat_draws import read_flat_draws


class Refit(NamedTuple):
    log_likelihood: Array  # (chain, draw, row), of the rows that were held out
    failure_reason: str  # empty if the refit is trusted


@dataclass(frozen=True)
class Refitter:
    """Refits `target` without rows of the variable `name`. A row is a flat index into its log likelihood.

    Attributes:
        shape: The shape of one draw of that log likelihood.
        start: The result for all rows.
        arguments: Those of each refit, except its model and start.
        client: A Dask client, or None.
    """

    target: Target
    name: str
    shape: tuple[int, ...]
    start: xr.DataTree
    arguments: CallArguments
    client: Any

    def compute_log_likelihood(self, points: Array) -> Array:
        """Return the log likelihood of every row, of shape (point, row)."""
        pointwise = cast(SupportsLogLikelihood, self.target).log_likelihood(points)
        return pointwise[self.name].reshape(len(points), -1)

    def run_refits(self, held_out_rows: Sequence[Array]) -> list[Refit]:
        """Return a refit for each array of rows. An error in a refit is raised."""
        if not held_out_rows:
            return []
        capability = require_capability(self.target, SupportsHoldingOut, "A refit by cross_validate")
        masked_target, mask_name = capability.build_masked_target(self.name, self.shape)
        # Only the approximation is needed, and a refit would warn that it omits the user's own groups.
        start = xr.DataTree.from_dict(
            {name: self.start.children[name].copy() for name in ("stages", "fingerprint")}
        )
        start.attrs = self.start.attrs
        datasets = {index: {mask_name: self._build_mask(rows)} for index, rows in enumerate(held_out_rows)}
        arguments = replace(self.arguments, model=masked_target, start=start)
        with start_batch(arguments, datasets, self.client) as outcomes:
            refits = {
                index: self._read_refit(outcome, masked_target, held_out_rows[index])
                for index, outcome in outcomes
            }
        return [refits[index] for index in datasets]

    def _build_mask(self, rows: Array) -> Array:
        mask = np.ones(self.shape, bool)
        mask.flat[rows] = False
        return mask

    def _read_refit(self, outcome: Outcome, masked_target: Target, rows: Array) -> Refit:
        if isinstance(outcome, Exception):
            outcome.add_note(
                f"This occurred in the refit of {self.name!r} without {len(rows)} rows, from row {rows[0]}."
            )
            raise outcome
        if is_interrupted(outcome):
            raise KeyboardInterrupt
        values = self.compute_log_likelihood(read_flat_draws(outcome, masked_target))[:, rows]
        return Refit(
            values.reshape(outcome["posterior"].sizes["chain"], -1, len(rows)),
            "" if outcome.attrs["verdict"] == "trusted" else outcome.attrs["reason"],
        )
