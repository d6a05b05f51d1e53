"""`Check`, the comparison of a diagnostic with its threshold, and the message for each failed check."""

from dataclasses import dataclass

# Keyed by check name. The name of a failed check becomes the result's `reason_code`, so keys are public API.
FAILURE_MESSAGES = {
    "improper": "the density does not decay along {variable}, so the posterior is improper",
    "underflow": "the density is not finite far in the tail of {variable}, where the posterior has mass",
    "overflow": "the log density rises to +inf far along {variable}, by an overflow or a singularity",
    "conditional": "the result is conditional on point estimates of {variable}",
    "rival_mode": "a secondary mode, which differs most in {variable}, is not accounted for",
    "unexplored_modes": "the mode search was still finding new modes along {variable} when it stopped",
    "pareto_k": "Pareto k is {value:.2f}, above {threshold:.2f}",
    "moment_k": "Pareto k for the mean of {variable} is {value:.2f}, above {threshold:.2f}",
    "efficiency": "the importance sampling efficiency (ESS / draws) is {value:.1%}, below {threshold:.1%}",
    "ess": "the ESS of {variable} is {value:.0f}, below {threshold:.0f}",
    "rhat": "R-hat of {variable} is {value:.3f}, above {threshold:.2f}",
    "divergences": "{value:.2%} of transitions diverged, above {threshold:.2%}",
    "energy": "E-BFMI is {value:.2f}, below {threshold:.2f}",
    "gradient_cost": "each effective draw takes {value:.0f} gradients, above {threshold:.0f}",
    "trajectory": "an independent draw of {variable} would take {value:.0f} steps, above {threshold:.0f}",
    "autocorrelation": "{variable} was sampled for {value:.0f} autocorrelation times, below {threshold:.0f}",
    "temperature": "tempering reached an inverse temperature of {value:.3g}, below {threshold:.0f}",
    "drift": "{variable} was still drifting, by {value:.1f} standard errors, above {threshold:.1f}",
    "interrupted": "the run was interrupted",
    "unfinished": "the run had not finished when this result was stored",
    "max_time": "max_time was exceeded",
    "unweighted": "the draws come from the variational fit, without importance weighting or refinement",
    "too_few_draws": "the run converged, but the requested chains and draws are too few to show it",
    "without_replacement": "resampling without replacement is biased",
}


@dataclass(frozen=True)
class Check:
    """The outcome of one diagnostic.

    Attributes:
        name: The reason code that the result reports if this check fails.
        value: The measured value.
        threshold: The minimum or maximum value that passes.
        passed: Whether `value` satisfies `threshold`.
        variable: The label of the element with the worst value, or "" for a check of the joint distribution.
    """

    name: str
    value: float
    threshold: float
    passed: bool
    variable: str = ""

    @property
    def failure_message(self) -> str:
        """A clause that describes the failure, without a leading capital or a full stop."""
        return FAILURE_MESSAGES[self.name].format(**vars(self))


def check_at_most(name: str, value: float, threshold: float, variable: str = "") -> Check:
    """Return a check that passes if `value <= threshold`. NaN fails."""
    return Check(name, float(value), float(threshold), bool(value <= threshold), variable)


def check_at_least(name: str, value: float, threshold: float, variable: str = "") -> Check:
    """Return a check that passes if `value >= threshold`. NaN fails."""
    return Check(name, float(value), float(threshold), bool(value >= threshold), variable)


def make_failed_check(name: str, variable: str = "") -> Check:
    """Return a failed check for a condition with no measured value. It has value 1 and threshold 0."""
    return check_at_most(name, 1, 0, variable)
