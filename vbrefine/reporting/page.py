"""`report`, which renders the sections into one self-contained HTML page with a Jinja template."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2
import numpy as np
import xarray as xr
from markupsafe import escape

from vbrefine.arrays import Rng
from vbrefine.inference.matching_target import create_matching_target
from vbrefine.reporting.advice import UsedOptions, get_advice
from vbrefine.reporting.chains import build_chains_section
from vbrefine.reporting.changes import build_changes_section
from vbrefine.reporting.drawing import render_data_url
from vbrefine.reporting.elements import VariableNames, find_draws, select_variables
from vbrefine.reporting.findings import collect_findings
from vbrefine.reporting.fit_traces import build_fit_section
from vbrefine.reporting.parameters import build_parameters_section
from vbrefine.reporting.predictive import build_predictive_section
from vbrefine.reporting.section import Panel, Section, SectionUnavailableError, format_number
from vbrefine.reporting.weights import build_weights_section
from vbrefine.results.datasets import read_checks
from vbrefine.results.stages import are_stages_removed, get_ordered_stages
from vbrefine.storage.files import StrPath, require_writable, write_atomically
from vbrefine.storage.root_attrs import read_root_attrs
from vbrefine.terminal import escape_controls


@dataclass(frozen=True)
class Report:
    """A rendered report. A notebook displays it in an iframe, which isolates the two style sheets."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox title="vbrefine report" srcdoc="{escape(self.html)}" '
            'style="width: 100%; height: 720px; border: 0; resize: vertical"></iframe>'
        )


def report(
    tree: xr.DataTree,
    path: StrPath | None = None,
    model: object = None,
    *,
    var_names: VariableNames = None,
    title: str = "vbrefine report",
    random_seed: int | Rng | None = 0,
) -> Report:
    """Render a result's verdict, its parameters and then the diagnostics of its computation as an HTML page.

    Args:
        tree: A result of `refine`, `fit` or `load`, or of another library's fit under `patch_pymc`.
        path: A file to write the page to. It is replaced atomically.
        model: The model that `tree` was computed from. It enables posterior predictive checks.
        var_names: The variables in the opening table and interval plots. By default all are.
        title: The page's title.
        random_seed: The seed of the predictive draws.

    Returns:
        The page, which displays in a notebook. Its `html` attribute is the source text.
    """
    stages = [] if are_stages_removed(tree) else get_ordered_stages(tree)
    names = select_variables(find_draws(tree.children["posterior"]), var_names)
    if path is not None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a file name, not a {type(path).__name__}. Pass a model as model=.")
        require_writable(path)
    target = None if model is None or not stages else create_matching_target(tree, model)
    rng = np.random.default_rng(random_seed)
    builders: dict[str, Callable[[], Section]] = {
        "The fit": lambda: build_fit_section(tree),
        "Importance weights": lambda: build_weights_section(tree),
        "What refinement changed": lambda: build_changes_section(tree),
        "Chains": lambda: build_chains_section(tree),
        "Predictive checks": lambda: build_predictive_section(tree, target, rng),
    }
    with np.errstate(all="ignore"):  # an untrusted result may contain NaN or infinities
        html = _load_template().render(
            title=title,
            result=read_root_attrs(tree),
            sizes=tree["posterior"].sizes,
            findings=collect_findings(tree),
            trusted_advice=get_advice("passed", UsedOptions()),
            parameters=_build_section_or_placeholder(lambda: build_parameters_section(tree, names)),
            stages=[_read_stage_fields(stage) for stage in stages],
            sections={
                heading: _build_section_or_placeholder(build) for heading, build in builders.items() if stages
            },
        )
    if path is not None:
        write_atomically(path, html.encode())
    return Report(html)


def _read_stage_fields(stage: xr.DataTree) -> dict[Hashable, Any]:
    return {**stage.attrs, "name": stage.name, "checks": read_checks(stage.children["checks"])}


def _build_section_or_placeholder(build: Callable[[], Section]) -> Section:
    try:
        return build()
    except SectionUnavailableError as error:
        return Section(str(error), ())


def _render_panel(panel: Panel) -> str | None:
    """Return a data URL, or None if the panel cannot be drawn."""
    try:
        return render_data_url(panel)
    except ValueError, ArithmeticError, IndexError:  # non-finite or constant draws
        return None


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vbrefine.reporting"),
        autoescape=True,
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_number": format_number, "render_panel": _render_panel}
    return environment.get_template("report.html")
