"""Warm starts: what a call reuses from the earlier result or the external fit that `start=` gives."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import xarray as xr

from vbrefine.arrays import Array
from vbrefine.diagnostics.checks import Check
from vbrefine.distributions.mixture import Approximation, Mixture
from vbrefine.families.base import Family
from vbrefine.families.supplied import UserApproximation
from vbrefine.fitting.previous_fit import PreviousFit
from vbrefine.inference.request import (
    Options,
    compute_approximation_digest,
    compute_array_digest,
    describe_options,
)
from vbrefine.inference.request_migration import read_fit_family, read_request
from vbrefine.results.datasets import read_checks
from vbrefine.results.fingerprint import is_same_model, require_same_layout
from vbrefine.results.schema import DENSITY_GROUPS
from vbrefine.results.stages import (
    UNFINISHED_REASON_CODES,
    StageNode,
    find_latest_fit,
    get_ordered_stages,
    read_stage,
)
from vbrefine.results.user_content import LIBRARY_GROUPS, UserContent
from vbrefine.storage.files import load
from vbrefine.storage.objects import read_model_object
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsExternalFit, get_unconstrained_names, marginalize_discrete

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStart:
    """The state that a call begins with. The defaults are those of a call with no earlier result.

    Attributes:
        family: The family to fit, or None to select it from the model.
        initial_digest: A digest of the initvals, or else of the initial point from `start`. An earlier fit is
            reused only if it has the same.
        initial_point: A flat point to begin the fit at, from an approximation that cannot be reused.
        previous_q: The fit to other data that `start` holds, which the fit stage updates.
        previous_family: The family options of that fit, or None if it must not be updated.
        earlier_stages: The stages to copy into the result.
        root_groups: The library's top-level groups in the tree of those stages.
        q: The approximation to refine. If it is set, no fit runs.
        fit_checks: The checks of the fit that gave `q`.
        user_content: What the user added to the earlier tree, to copy into the result.
        dropped_names: What the user added to `start` that is not valid for new draws.
    """

    family: Family | None
    initial_digest: str | None = None
    initial_point: Array | None = None
    previous_q: Mixture | None = None
    previous_family: Options | None = None
    earlier_stages: tuple[StageNode, ...] = ()
    root_groups: dict[str, xr.Dataset] = field(default_factory=dict)
    q: Mixture | None = None
    fit_checks: tuple[Check, ...] = ()
    user_content: UserContent = field(default_factory=UserContent)
    dropped_names: tuple[str, ...] = ()

    def select_target(self, target: Target) -> Target:
        """Marginalise the discrete variables where possible, unless `q` includes them or `family` is set."""
        if self.q is None:
            keeps_discrete = self.family is not None
        else:
            keeps_discrete = len(self.q.components[0].get_centre()) == target.layout.size
        if keeps_discrete or (marginal_target := marginalize_discrete(target)) is None:
            return target
        logger.debug("Marginalised %d discrete values", target.layout.size - marginal_target.layout.size)
        return marginal_target

    def get_previous_fit(self, family: Family) -> PreviousFit | None:
        """Return what a fit of `family` can reuse from the fit to other data, if there is one."""
        if self.previous_q is None:
            return None
        main, *others = self.previous_q.components
        is_same_family = self.previous_family is not None and self.previous_family == describe_options(family)
        return PreviousFit(main if is_same_family else None, tuple(other.get_centre() for other in others))

    def compute_start_digest(self, target: Target) -> str | None:
        if self.q is not None:
            return compute_approximation_digest(self.q, target.layout.size)
        return None if self.initial_point is None else compute_array_digest(self.initial_point)


def read_start(start: Any, target: Target, warm_start: WarmStart) -> WarmStart:
    """Add what the `start` argument supplies to `warm_start`, which holds the family and initvals digest."""
    if start is None:
        return warm_start
    if isinstance(start, str | os.PathLike):
        start = load(start)
    if not isinstance(start, xr.DataTree):
        approximation = _read_external_fit(start, target)
        if warm_start.family is not None:
            raise ValueError("Give a fit as start= or a family=, not both.")
        logger.debug("start is an external fit, of type %r", type(start).__name__)
        return replace(warm_start, family=UserApproximation(approximation))

    stages = get_ordered_stages(start)
    require_same_layout(start, target, "start")
    content = read_user_content(start, target, len(stages))
    derived_names = tuple(content.list_derived_names())
    if is_same_model(start, target):
        warm_start = replace(warm_start, user_content=content.select_root(), dropped_names=derived_names)
        return reuse_stages(start, len(stages), target, warm_start)

    logger.debug("start is for other data or an edited model: it only initialises the fit")
    fit = find_latest_fit(stages)
    try:
        initial_point = _read_latest_approximation(stages, target).components[0].get_centre()
        warm_start = replace(
            warm_start,
            previous_q=read_model_object(fit.children["approximation"], target),
            # With initvals, the fit begins at those.
            previous_family=None if warm_start.initial_digest else read_fit_family(fit),
        )
    except KeyError:  # the approximation refers to a hierarchical site that the model no longer has
        initial_point = start.children["fingerprint"].dataset["points"].values[0]
    return replace(
        warm_start,
        initial_digest=warm_start.initial_digest or compute_array_digest(initial_point),
        initial_point=initial_point,
        user_content=content.select_root_attrs(),
        dropped_names=(*content.list_root_groups(), *derived_names),
    )


def reuse_stages(tree: xr.DataTree, stage_count: int, target: Target, warm_start: WarmStart) -> WarmStart:
    """Keep the first `stage_count` stages of `tree`, and their approximation unless a new fit is needed."""
    if warm_start.earlier_stages:  # `tree` is the store, and supersedes `start`
        warm_start = replace(
            warm_start, initial_point=None, earlier_stages=(), root_groups={}, q=None, fit_checks=()
        )
    stages = get_ordered_stages(tree)[:stage_count]
    if not stages:
        return warm_start
    root_groups = {
        name: group.to_dataset(inherit=False)
        for name, group in tree.children.items()
        if name in LIBRARY_GROUPS
    }
    warm_start = replace(warm_start, earlier_stages=tuple(map(read_stage, stages)), root_groups=root_groups)
    q = _read_latest_approximation(stages, target)
    fit = find_latest_fit(stages)
    fit_checks = read_checks(fit.children["checks"])
    refit_reason = _find_refit_reason(fit, fit_checks, warm_start)
    if refit_reason is None:
        logger.debug("Keeping %d earlier stages, and reusing their fit", len(stages))
        return replace(warm_start, q=q, fit_checks=fit_checks)
    logger.debug("Keeping %d earlier stages, and fitting again: %s", len(stages), refit_reason)
    if warm_start.initial_point is not None:
        return warm_start
    return replace(warm_start, initial_point=q.components[0].get_centre())


def read_user_content(tree: xr.DataTree, target: Target, copied_stage_count: int) -> UserContent:
    """Return what the user added to `tree`. Its request says which of its content vbrefine computed."""
    if (request := read_request(tree)) is None:
        return UserContent.read(tree, target.deterministics, (), copied_stage_count)
    names = [
        *request.deterministics,
        *(get_unconstrained_names(target) if request.include_transformed else ()),
    ]
    density_groups = [name for name in DENSITY_GROUPS if getattr(request, name)]
    return UserContent.read(tree, names, density_groups, copied_stage_count)


def _read_external_fit(start: Any, target: Target) -> Approximation:
    if isinstance(start, Approximation):
        return start
    if isinstance(target, SupportsExternalFit) and (approximation := target.read_fit(start)) is not None:
        return approximation
    advice = " For starting values, use initvals=." if isinstance(start, dict) else ""
    raise TypeError(
        f"start takes a tree, a saved file or pm.fit's result, not a {type(start).__name__}.{advice}"
    )


def _find_refit_reason(fit: xr.DataTree, fit_checks: Sequence[Check], warm_start: WarmStart) -> str | None:
    """Return why the earlier stage `fit` cannot be reused, or None if it can."""
    family = warm_start.family
    if any(check.name in UNFINISHED_REASON_CODES for check in fit_checks):
        return "the earlier fit is unfinished"
    if warm_start.initial_digest not in (None, fit.attrs.get("initial_digest")):
        return "the initial values differ"
    if isinstance(family, UserApproximation):
        return "an approximation was supplied"
    if family is not None and read_fit_family(fit) != describe_options(family):
        return "the family differs"
    return None


def _read_latest_approximation(stages: Sequence[xr.DataTree], target: Target) -> Mixture:
    latest_stage = [stage for stage in stages if "approximation" in stage.children][-1]
    return read_model_object(latest_stage.children["approximation"], target)
