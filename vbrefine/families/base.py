"""The interface of a variational family: fit q around one mode, from one start."""

from abc import ABC, abstractmethod
from typing import ClassVar

from vbrefine.arrays import Array, Rng
from vbrefine.diagnostics.checks import Check
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator, SurrogateDensity
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.target.base import SHORT_RUN_EVALUATIONS, Target

type StageGroups = dict[str, dict[str, tuple[tuple[str, ...], Array]]]  # {group: {variable: (dims, values)}}


class Family(ABC):
    """A variational family and its options.

    Attributes:
        name: The value of `family=` that selects it.
        expected_evaluation_count: Points that a typical fit evaluates, which selects the back end.
        has_exact_elbo: Whether the values in a fit's trace are the ELBO itself, and not estimates.
        is_expensive: If so, the mode search fits this family only where a Gaussian fit finds a new mode.
        screens_starts_by_fitting: Whether a fit costs less than gradient ascent, so that the mode search
            should fit from every start.
        has_own_search: Whether it is the latent Gaussian family, whose fit covers all its modes.
    """

    name: ClassVar[str]
    expected_evaluation_count: ClassVar[int] = SHORT_RUN_EVALUATIONS
    has_exact_elbo: ClassVar[bool] = False
    is_expensive: ClassVar[bool] = False
    screens_starts_by_fitting: ClassVar[bool] = False
    has_own_search: ClassVar[bool] = False

    @abstractmethod
    def fit(
        self,
        evaluator: DensityEvaluator,
        start: Array,
        rng: Rng,
        trace: OptimizationTrace,
        is_at_mode: bool = False,
    ) -> OptimizationResult[MixtureComponent]:
        """Maximise the ELBO, and append the steps to `trace`.

        Args:
            start: A point of finite density, of shape (layout.size,).
            is_at_mode: Whether an optimiser has converged at `start`, so the fit must stay in that basin.
        """

    def validate_target(self, target: Target) -> None:  # noqa: B027
        """Raise ModelError, before any evaluation, if this family does not support `target`."""

    def create_surrogate(self, target: Target) -> SurrogateDensity | None:
        """Return a faster density to evaluate instead of `target` during the fit, if there is one."""
        return None

    def build_stage_groups(self, component: MixtureComponent) -> StageGroups:
        """Return additional groups for the fit stage in the result tree."""
        return {}

    def get_failed_checks(self) -> tuple[Check, ...]:
        """Return the checks that fail whatever the fit, so that no result based on it can be trusted."""
        return ()
