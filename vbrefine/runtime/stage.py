"""The result of the fit or of one refiner: its draws, checks and statistics."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from vbrefine.arrays import Array
from vbrefine.diagnostics.checks import Check
from vbrefine.distributions.mixture import Mixture
from vbrefine.runtime.draws import ResampledDraws

CHAINLESS_KINDS = ("fit", "importance", "resample", "smc")


@dataclass(frozen=True, eq=False)
class Stage:
    kind: str  # "fit", "resample" or the name of a refiner
    approximation: Mixture  # the best q known once this stage has run
    points: Array  # (chain, draw, flat); `ResampledDraws` in a stage from `build_resampled_stage`
    checks: tuple[Check, ...] = ()
    stats: dict[str, Array] = field(default_factory=dict)  # each (chain, draw)
    attrs: dict[str, Any] = field(default_factory=dict)
    # Further groups for the tree: {group: {variable: (dims, values)}}.
    groups: dict[str, dict[str, tuple[tuple[str, ...], Array]]] = field(default_factory=dict)
    # Points and the target's uncompiled log density there, if the stage made no other evaluation of it.
    reference_evaluations: tuple[Array, Array] | None = None

    @property
    def failed_checks(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def is_weighted(self) -> bool:
        """Whether the draws have importance weights, and resampling multiplicities in `stats["copies"]`."""
        return "copies" in self.stats

    @property
    def has_chains(self) -> bool:
        """Whether the draws are Markov chains, as opposed to independent draws or particles."""
        return self.kind not in CHAINLESS_KINDS and not self.is_weighted

    def get_value(self, name: str) -> float:
        """Return the value of the check `name`, or 0 if that was not made."""
        return next((check.value for check in self.checks if check.name == name), 0.0)

    def has_failed(self, *names: str) -> bool:
        """Return whether any check with one of these `names` has failed."""
        return any(check.name in names for check in self.failed_checks)


def reshape_to_chains(values: Array, chain_count: int) -> Array:
    """Reshape (row, ...) to (chain, draw, ...) in order, so that duplicates from resampling stay adjacent."""
    return values.reshape(chain_count, len(values) // chain_count, *values.shape[1:])


def round_up_to_multiple(value: float, divisor: int) -> int:
    return int(-(-value // divisor) * divisor)


def build_resampled_stage(weighted: Stage) -> Stage:
    """Return the equally weighted draws on which the checks of an importance stage were computed."""
    chain_count, multiplicities = len(weighted.points), weighted.stats["copies"].ravel()
    source_indices = reshape_to_chains(np.repeat(np.arange(len(multiplicities)), multiplicities), chain_count)
    points = cast(Array, ResampledDraws(weighted.points, source_indices))
    stats = {"lp": weighted.stats["log_p"].ravel()[source_indices], "source": source_indices}
    return Stage("resample", weighted.approximation, points, weighted.checks, stats, {"replace": 1})
