"""The recommended actions for each reason code. Text between backticks is rendered as code.

A sentence may have a condition on the options of the call, so that it never recommends what was already used.
"""

import json
from collections.abc import Callable
from typing import NamedTuple, Self

import xarray as xr

from vbrefine.storage.root_attrs import read_root_attrs


class UsedOptions(NamedTuple):
    """What the call that produced a result requested, and what it ran."""

    family: str = "auto"
    method: str = "auto"
    has_store: bool = False
    tried: frozenset[str] = frozenset()  # the families that were fitted, and the kinds of the stages

    @classmethod
    def from_tree(cls, tree: xr.DataTree) -> Self:
        attrs, stages = read_root_attrs(tree), tree.children["stages"].children.values()
        try:
            request = json.loads(attrs["request"])
            family, method = ((request[key] or {"name": "auto"})["name"] for key in ("family", "method"))
        except KeyError, TypeError, ValueError:  # the first file format has no such record
            family = method = "auto"
        tried = {str(stage.attrs.get(key)) for stage in stages for key in ("kind", "family")}
        return cls(family, method, "has_store" in attrs, frozenset(tried))


type Condition = Callable[[UsedOptions], bool]
type Sentence = str | tuple[Condition, str]


def _suggest_untried(option: str, name: str, purpose: str = "") -> Sentence:
    return lambda used: name not in used.tried, f'Try `{option}="{name}"`{purpose}.'


USE_AUTO_METHOD: Sentence = (lambda used: used.method != "auto", 'Use `method="auto"` to try other refiners.')
USE_AUTO_FAMILY: Sentence = (
    lambda used: used.family != "auto",
    'Use `family="auto"`, which adapts the approximation to the draws.',
)
REPEAT_CALL = "Repeat the call with the same `store=`, and it resumes where it stopped."
CONTINUE = "Pass this result as `start=` to reuse its approximation, or add `store=` to keep the draws too."

# One entry for each key of `diagnostics.checks.FAILURE_MESSAGES`, for each cause that `identifiability.py`
# finds, and for a trusted result.
ADVICE: dict[str, tuple[Sentence, ...]] = {
    "passed": (
        "Use the posterior as you would that of `pm.sample`.",
        "The checks validate the computation, not the model: use predictive checks for that.",
    ),
    "improper": (
        "The data do not identify this variable, and its prior is flat.",
        "Give it a proper prior, or remove the redundant parameter.",
        "No sampler can correct an improper posterior.",
    ),
    "overflow": (
        "Far from the draws the log density is unbounded. It may be computed inaccurately there.",
        "Bound the prior of this variable to its plausible values.",
    ),
    "underflow": (
        "This variable comes nearer to its bound than float64 can represent.",
        "Give its prior a shape or concentration of at least 0.01, or use a built-in likelihood.",
    ),
    "conditional": (
        "Uncertainty in these variables is ignored, so the intervals of the others are too narrow.",
        "For the full posterior, refine again with a family that has no `point=`.",
    ),
    "rival_mode": (
        "The posterior has separate modes with unknown weights.",
        _suggest_untried("method", "smc"),
        "If the modes are symmetric, exclude all but one with an ordering or a sign constraint.",
    ),
    "unexplored_modes": (
        "There are more modes than the search can enumerate.",
        "Restrict the prior of this variable to a plausible range.",
        "If a symmetry or a periodicity causes the modes, constrain it.",
    ),
    "pareto_k": (
        "The approximation q is too narrow, so a few weights dominate.",
        USE_AUTO_METHOD,
        USE_AUTO_FAMILY,
    ),
    "moment_k": (
        "This variable has a heavier tail than the approximation q, so its sd and quantiles are unreliable.",
        USE_AUTO_METHOD,
        "A prior with a lighter tail also helps.",
    ),
    "efficiency": (
        "The approximation q is too inaccurate for importance sampling.",
        USE_AUTO_METHOD,
        USE_AUTO_FAMILY,
    ),
    "ess": (
        USE_AUTO_METHOD,
        USE_AUTO_FAMILY,
        "Reparameterise the slowest variable, or give it a more informative prior.",
        "If this ESS is sufficient for your purpose, lower `target_ess=`.",
    ),
    "rhat": (
        "The chains have not converged to the same distribution: see their traces in the report.",
        "If they mix slowly, raise `target_ess=` for a longer run.",
        "If they stay in separate regions, look for a variable that the data do not identify.",
        _suggest_untried("method", "smc", ", which can weight such regions"),
    ),
    "divergences": (
        "The curvature of part of the posterior is too high for the step size, often where a scale nears 0.",
        "Use a non-centred parameterisation, or give that scale a prior that avoids zero.",
        _suggest_untried("family", "structured"),
        "`method=vbrefine.HMC(target_accept=...)` with a value nearer to 1 takes smaller steps.",
    ),
    "energy": (
        "The chains explore the tails too slowly, as in a funnel.",
        "Use a non-centred parameterisation, and give scale parameters priors with lighter tails.",
        _suggest_untried("family", "structured"),
    ),
    "gradient_cost": ("HMC was slow in the approximation's coordinates, and gave way to NUTS.",),
    "trajectory": (
        "The posterior is a long, curved ridge, which NUTS cannot follow either.",
        "Remove the redundancy that involves this variable, or give it a more informative prior.",
    ),
    "autocorrelation": (
        "The run is too short relative to the walkers' autocorrelation time.",
        "Raise `target_ess=` for a longer run.",
        _suggest_untried("method", "hmc", " if the model has a gradient"),
    ),
    "temperature": (
        "SMC exhausted its evaluation budget before tempering reached the posterior.",
        "Improve the fit with better `initvals=`, or raise `target_ess=`, which raises the budget.",
        USE_AUTO_FAMILY,
    ),
    "drift": (
        "The particles were not yet stationary.",
        "Take smaller tempering steps, with a larger `ess_share` in `method=vbrefine.SMC(ess_share=...)`.",
        USE_AUTO_FAMILY,
    ),
    "interrupted": (
        (lambda used: used.has_store, REPEAT_CALL),
        (lambda used: not used.has_store, CONTINUE),
    ),
    "unfinished": ("This is a checkpoint.", REPEAT_CALL),
    "max_time": (
        "Allow a longer `max_time=`.",
        (lambda used: used.has_store, REPEAT_CALL),
        (lambda used: not used.has_store, CONTINUE),
    ),
    "unweighted": (
        "This is an approximation.",
        "To check and correct it, call `vbrefine.refine(model, start=tree)`.",
    ),
    "too_few_draws": ("Raise `draws=`. The stage before the last, in `stages`, has every draw of the run.",),
    "without_replacement": (
        "Use these draws as initial values or for plots.",
        "For estimates, resample with `replace=True`.",
    ),
    "sign": ("Fix the sign with a positive prior, such as `HalfNormal`, on one element of each factor.",),
    "permutation": (
        "Order the components with `transform=pm.distributions.transforms.ordered`, use fewer of them, or "
        "use only quantities that do not depend on their order, such as predictions.",
    ),
    "signed_permutation": (
        "Make one weight of each unit or factor positive and ordered, or use only quantities that depend on "
        "neither, such as predictions.",
    ),
    "weak": (
        "Give these variables more informative priors, or remove redundant ones, such as spare components.",
        "Quantities that the data do identify, such as predictions, may have converged: check their R-hat.",
    ),
}
# For a check that a user-defined refiner or a later version has added.
DEFAULT_ADVICE = "See the value and threshold of this check in the list of stages."


def get_advice(code: str, used: UsedOptions) -> str:
    """Return the sentences for `code` that apply to a call with the options `used`."""
    return " ".join(
        sentence if isinstance(sentence, str) else sentence[1]
        for sentence in ADVICE.get(code, (DEFAULT_ADVICE,))
        if isinstance(sentence, str) or sentence[0](used)
    )
