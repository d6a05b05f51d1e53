"""The amortised family: independent normals for the global variables, and a network for local latents."""

from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.errors import ModelError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.base import Family
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsRows, require_capability
from vbrefine.target.rows import Rows
from vbrefine.validation import require_positive
from vbrefine.vi.amortized import fit_amortized_gaussian


@dataclass(frozen=True, kw_only=True)
class Amortized(Family):
    """A Gaussian for each row's latents, whose mean and covariance one network computes from the row's data.

    Args:
        width: Hidden units in the network.
        batch_size: The maximum number of rows to train the network on. The global variables use all rows.
    """

    name: ClassVar[str] = "amortized"
    is_expensive: ClassVar[bool] = True
    width: int = 16
    batch_size: int = 4096

    def __post_init__(self) -> None:
        require_positive(Integral, width=self.width, batch_size=self.batch_size)

    def validate_target(self, target: Target) -> None:
        rows = _get_rows(target)
        if not rows.latents:
            raise ModelError(
                f"No free variable has the {rows.row_count:,} rows on its first axis, so there is nothing to "
                "amortise. Put the rows first in the latents' shape, or use another family."
            )
        if not rows.data:
            raise ModelError(
                f"The {rows.row_count:,} rows have no data for the network to read. "
                "Pass the data as observed= or pm.Data."
            )
        for name, values in rows.data.items():
            if not np.isfinite(values).all():
                raise ModelError(f"{name} has missing or infinite values, which the network cannot read.")

    def fit(
        self,
        evaluator: DensityEvaluator,
        start: Array,
        rng: Rng,
        trace: OptimizationTrace,
        is_at_mode: bool = False,
    ) -> OptimizationResult[MixtureComponent]:
        transport, converged = fit_amortized_gaussian(
            evaluator, _get_rows(evaluator.target), start, self.width, self.batch_size, rng, trace
        )
        return OptimizationResult(MixtureComponent(len(start), transport), converged)


def _get_rows(target: Target) -> Rows:
    return require_capability(target, SupportsRows, "family='amortized'").rows()
