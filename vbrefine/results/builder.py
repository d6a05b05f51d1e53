"""Builds the result tree from the stages of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.diagnostics.checks import Check, make_failed_check
from vbrefine.results.datasets import DatasetLabeller, build_checks_group, build_plain_group
from vbrefine.results.fingerprint import FINGERPRINT, build_fingerprint_group, disperse_points
from vbrefine.results.lazy_draws import build_resampled_group
from vbrefine.results.schema import build_required_statistics
from vbrefine.results.stages import (
    EVIDENCE_ATTRIBUTES,
    StageNode,
    assemble_tree,
    build_verdict,
    find_source_stage,
)
from vbrefine.results.user_content import UserContent
from vbrefine.runtime.draws import constrain_draws, select_small_deterministics, split_resampling
from vbrefine.runtime.stage import Stage, reshape_to_chains
from vbrefine.storage.groups import Group
from vbrefine.storage.objects import build_object_group
from vbrefine.target.base import Labels, Target
from vbrefine.target.capabilities import (
    SupportsLogLikelihood,
    SupportsLogPrior,
    compute_log_normalizer,
    compute_model_digest,
    compute_uncompiled_density,
    get_data,
    get_group_attrs,
    get_log_likelihood_labels,
    get_unconstrained_names,
    get_unmarginalized_target,
    require_capability,
    sample_marginalized,
)

POSTERIOR_ATTRS = {"inference_library": "vbrefine"}


@dataclass(kw_only=True)
class TreeBuilder:
    """Builds the trees of one call. It caches each stage's groups, as every checkpoint needs them again.

    Attributes:
        target: The target that the stages sample.
        deterministics: The names of the deterministics to include.
        has_log_likelihood: Whether the final tree has the pointwise log likelihood.
        has_log_prior: Whether it has the log prior.
        has_transformed: Whether its posterior has the unconstrained values too.
        earlier_stages: The stages copied from `start` or `store`.
        earlier_root_groups: The top-level groups of their tree, used until this call has a stage.
        earlier_fit_checks: The checks of the earlier fit, if this call reuses it.
        root_attrs: Attributes to add to the root.
        fit_attrs: Attributes to add to a fit stage.
        user_content: What the user added to the earlier tree.
        is_stored: Whether the call has a store, and so can be resumed.
    """

    target: Target
    deterministics: tuple[str, ...]
    has_log_likelihood: bool
    has_log_prior: bool
    has_transformed: bool
    earlier_stages: Sequence[StageNode]
    earlier_root_groups: dict[str, xr.Dataset]
    earlier_fit_checks: Sequence[Check]
    root_attrs: dict[str, Any]
    fit_attrs: dict[str, str]
    user_content: UserContent
    is_stored: bool

    def __post_init__(self) -> None:
        self._small_deterministics = select_small_deterministics(self.target, self.deterministics)
        self._labeller = DatasetLabeller(self.target.labels)
        self._digest = compute_model_digest(get_unmarginalized_target(self.target))
        # Each entry holds the stage that it was built from, as a finished stage replaces a partial one.
        self._stage_cache: dict[int, tuple[Stage, dict[str, Group]]] = {}
        self._model_cache: tuple[Stage, dict[str, Group]] | None = None

    def build_tree(
        self, stages: Sequence[Stage], stop_code: str | None = None, is_final: bool = True
    ) -> xr.DataTree:
        """Return the tree of the earlier stages followed by `stages`.

        Args:
            stages: This call's stages so far.
            stop_code: The reason code of a run that has not finished.
            is_final: False for a checkpoint, which omits the large deterministics and the log densities.
        """
        stop_checks = () if stop_code is None else (make_failed_check(stop_code),)
        root_attrs = dict(self.root_attrs)
        if stop_code is not None and self.is_stored:
            root_attrs["has_store"] = 1
        if not stages:
            kind = find_source_stage(self.earlier_stages).attrs["kind"]
            attrs = root_attrs | build_verdict(kind, stop_checks or self.earlier_fit_checks)
            return self.user_content.add_to(
                assemble_tree(self.earlier_stages, self.earlier_root_groups, attrs)
            )

        last_stage = stages[-1]
        fit_checks = stages[0].checks if stages[0].kind == "fit" else self.earlier_fit_checks
        nodes = [*self.earlier_stages]
        for stage in stages:
            checks = _collect_checks(stage, fit_checks)
            nodes.append(self._build_node(stage, nodes, checks, is_last=stage is last_stage))
        # Without a digest, dispersed points identify the model. A caller who has stopped the run waits for
        # their evaluation only if the run can be resumed.
        has_dispersed_points = self._digest is None and (self.is_stored or stop_code is None)
        if has_dispersed_points:
            nodes[len(self.earlier_stages)].attrs["density_evaluations"] += FINGERPRINT.dispersed_point_count

        stats = last_stage.stats | build_required_statistics(last_stage.stats, last_stage.points.shape[:2])
        groups = {
            "posterior": nodes[-1].groups["posterior"],
            "sample_stats": self._labeller.build_group(stats),
        }
        if is_final:
            groups |= self._build_final_groups(last_stage)

        if stop_code is not None:
            checks = (*stop_checks, *(check for check in last_stage.checks if check.name == "ess"))
        attrs = root_attrs | build_verdict(find_source_stage(nodes).attrs["kind"], checks)
        if attrs["verdict"] == "trusted":
            attrs |= _compute_evidence_attrs(nodes, self.target)
            attrs["reason"] += _describe_label_symmetry(last_stage)
        if self._model_cache is None or self._model_cache[0] is not stages[0]:
            self._model_cache = stages[0], self._build_model_groups(stages[0], has_dispersed_points)
        tree = assemble_tree(nodes, groups | self._model_cache[1], attrs)
        for name in tree.children.keys() - {"stages", "fingerprint"}:
            tree.children[name].attrs.update(get_group_attrs(get_unmarginalized_target(self.target)))
        return self.user_content.add_to(tree)

    def _build_node(
        self, stage: Stage, earlier_nodes: Sequence[StageNode], checks: Sequence[Check], is_last: bool
    ) -> StageNode:
        order = len(earlier_nodes)
        # A resampling carries the checks of its source, so its reason names that stage.
        source_kind = (
            find_source_stage(earlier_nodes).attrs["kind"] if stage.kind == "resample" else stage.kind
        )
        if order not in self._stage_cache or self._stage_cache[order][0] is not stage:
            self._stage_cache[order] = stage, self._build_stage_groups(stage, order)
        attrs = {
            "kind": stage.kind,
            "order": order,
            "parent_order": order - 1,
            **build_verdict(source_kind, checks),
            "decision": _describe_decision(checks, is_last),
        }
        is_trusted = attrs["verdict"] == "trusted"
        for name, value in stage.attrs.items():
            if is_trusted or name not in EVIDENCE_ATTRIBUTES:
                attrs[name] = np.asarray(value).item()
        if stage.kind == "fit":
            attrs |= self.fit_attrs
        return StageNode(attrs, self._stage_cache[order][1])

    def _build_stage_groups(self, stage: Stage, order: int) -> dict[str, Group]:
        points, indices = split_resampling(self.target, stage.points)
        if indices is None:
            posterior = self._build_posterior(replace(stage, points=points), self._small_deterministics)
        else:  # the weighted stage precedes this one
            posterior = build_resampled_group(self._stage_cache[order - 1][1]["posterior"], indices)
        groups = {
            "posterior": posterior,
            "checks": build_checks_group(stage.checks),
            **{name: build_plain_group(variables) for name, variables in stage.groups.items()},
        }
        if stage.kind != "resample":
            groups["approximation"] = build_object_group(stage.approximation)
        if stage.stats:
            groups["sample_stats"] = self._labeller.build_group(stage.stats)
        return groups

    def _build_posterior(self, stage: Stage, deterministics: list[str]) -> Group:
        relabel = stage.approximation.relabel_for_output
        draws = constrain_draws(self.target, relabel, stage.points, deterministics)
        return self._labeller.build_group(draws, attrs=POSTERIOR_ATTRS)

    def _build_final_groups(self, stage: Stage) -> dict[str, Group]:
        """Return the top-level groups that a checkpoint omits, or has in a smaller form."""
        target, groups = self.target, {}
        if self.has_transformed or len(self._small_deterministics) < len(self.deterministics):
            groups["posterior"] = self._build_posterior(stage, list(self.deterministics))
        if self.has_transformed:
            # An unconstrained value may have another shape than its variable, so it gets default dims.
            extra = _build_evaluated_group(stage, self._split_transformed, Labels({}, {}))
            posterior = groups["posterior"]
            groups["posterior"] = replace(
                posterior,
                variables={**posterior.variables, **extra.variables},
                coords={**posterior.coords, **extra.coords},
            )
        if self.has_log_likelihood:
            likelihood = require_capability(target, SupportsLogLikelihood, "log_likelihood=True")
            labels = get_log_likelihood_labels(target)
            groups["log_likelihood"] = _build_evaluated_group(stage, likelihood.log_likelihood, labels)
        if self.has_log_prior:
            prior = require_capability(target, SupportsLogPrior, "log_prior=True")
            groups["log_prior"] = _build_evaluated_group(
                stage, prior.compute_log_prior, prior.get_log_prior_labels()
            )
        return groups

    def _split_transformed(self, points: Array) -> dict[str, Array]:
        """Return the unconstrained values of the transformed variables, by names such as "sigma_log__"."""
        target = get_unmarginalized_target(self.target)
        values = target.layout.split(sample_marginalized(self.target, points))
        return {key: values[name] for key, name in get_unconstrained_names(target).items()}

    def _build_model_groups(self, first_stage: Stage, has_dispersed_points: bool) -> dict[str, Group]:
        """Return the groups that describe the model: its data, and its fingerprint."""
        target, unmarginalized_target = self.target, get_unmarginalized_target(self.target)
        data = get_data(target)
        groups = {name: self._labeller.build_group(arrays, ()) for name, arrays in data.items() if arrays}

        # Compiling a density only for the fingerprint would take longer than evaluating it uncompiled.
        is_compiled = unmarginalized_target is target and first_stage.attrs["density_evaluations"] > 0
        density = (
            target.density if is_compiled else partial(compute_uncompiled_density, unmarginalized_target)
        )
        points = sample_marginalized(target, first_stage.points[0, : FINGERPRINT.reference_point_count])
        points, log_p = first_stage.reference_evaluations or (points, density(points))
        if has_dispersed_points:
            dispersed_points = sample_marginalized(
                target, disperse_points(np.concatenate(first_stage.points), target.layout)
            )
            points, log_p = np.vstack([points, dispersed_points]), np.append(log_p, density(dispersed_points))
        groups["fingerprint"] = build_fingerprint_group(
            unmarginalized_target, self._digest, data, points, log_p, self._small_deterministics
        )
        return groups


def _build_evaluated_group(
    stage: Stage, evaluate: Callable[[Array], dict[str, Array]], labels: Labels
) -> Group:
    """Return the group of the arrays that `evaluate` computes from the flat draws of `stage`."""
    points = np.asarray(stage.points)
    arrays = evaluate(stage.approximation.relabel_for_output(points.reshape(-1, points.shape[-1])))
    return DatasetLabeller(labels).build_group(
        {name: reshape_to_chains(values, len(points)) for name, values in arrays.items()}
    )


def _collect_checks(stage: Stage, fit_checks: Sequence[Check]) -> tuple[Check, ...]:
    """Return the checks that decide the verdict of `stage`. A fit's draws alone are never trusted."""
    if stage.kind == "fit":
        return (*fit_checks, make_failed_check("unweighted"))
    return (*fit_checks, *stage.checks)


def _describe_decision(checks: Sequence[Check], is_last: bool) -> str:
    """Return a stage's `decision` attribute: whether the run stopped after it, and the reason."""
    failed_check = next((check for check in checks if not check.passed), None)
    if failed_check is None:
        return "stopped: every check passed" if is_last else "continued to resample"
    return f"{'stopped' if is_last else 'continued'}: {failed_check.failure_message}"


def _describe_label_symmetry(stage: Stage) -> str:
    """Return a sentence to append to the reason if the draws are from only one of several labellings."""
    symmetry = stage.approximation.label_symmetry
    if symmetry is None or symmetry.is_connected:
        return ""
    return f" The {symmetry.label_count} component labels are interchangeable, so one labelling is returned."


def _compute_evidence_attrs(nodes: Sequence[StageNode], target: Target) -> dict[str, float]:
    """Return the log evidence, its standard error, and KL(q || posterior), where the evidence is defined."""
    source = find_source_stage(nodes)
    if "log_evidence" not in source.attrs or (log_normalizer := compute_log_normalizer(target)) is None:
        return {}
    elbo = [node.attrs["elbo"] for node in nodes if "elbo" in node.attrs][-1]
    # The ELBO is that of the target's own density, which includes the normaliser.
    kl_gap = source.attrs["log_evidence"] + log_normalizer - elbo
    return {name: source.attrs[name] for name in EVIDENCE_ATTRIBUTES} | {"kl_gap": kl_gap}
