"""Formats the verdict, stages and findings of a result as terminal text or as JSON."""

import json
import textwrap
from dataclasses import asdict

import xarray as xr

from vbrefine.reporting.findings import Finding, collect_findings
from vbrefine.reporting.section import format_number
from vbrefine.results.datasets import read_checks
from vbrefine.results.queries import summary
from vbrefine.storage.plain_json import convert_to_json
from vbrefine.terminal import escape_controls

LINE_WIDTH = 100  # characters; fixed, so that the output does not depend on the terminal
MIN_COLUMN_WIDTH = 9  # characters; the length of the longest heading
COLUMN_HEADINGS = {
    "seconds": "seconds",
    "gradient_evaluations": "gradients",
    "density_evaluations": "densities",
    "pareto_k": "Pareto k",
    "ess": "ESS",
    "rhat": "R-hat",
}


def format_text_summary(tree: xr.DataTree) -> str:
    attrs, stage_table = tree.attrs, _format_stage_table(tree)
    paragraphs = [
        f"Verdict: {escape_controls(attrs['verdict'])}",
        textwrap.fill(escape_controls(attrs["reason"]), LINE_WIDTH),
        stage_table,
    ]
    if "log_evidence" in attrs:
        paragraphs.append(f"Log evidence: {attrs['log_evidence']:.2f} +/- {attrs['log_evidence_se']:.2g}")
    paragraphs += map(_format_finding, collect_findings(tree))
    return "\n\n".join(paragraphs)


def format_json_summary(tree: xr.DataTree) -> str:
    """Return one object in strict JSON: NaN and infinities become null."""
    stages = [
        {
            "name": name,
            **row,
            "checks": list(map(asdict, read_checks(tree["stages"][name].children["checks"]))),
        }
        for name, row in summary(tree).to_dict(orient="index").items()
    ]
    attrs = {name: value for name, value in tree.attrs.items() if name != "request"}
    findings = [
        {"problem": finding.problem, "variables": finding.variables, "advice": finding.advice}
        for finding in collect_findings(tree)
    ]
    return json.dumps(convert_to_json({**attrs, "findings": findings, "stages": stages}), indent=2)


def _format_stage_table(tree: xr.DataTree) -> str:
    table = summary(tree).round({"seconds": 2, "pareto_k": 2})[list(COLUMN_HEADINGS)]
    table = table.rename(index=escape_controls, columns=COLUMN_HEADINGS).rename_axis(None)
    return table.map(format_number).replace("n/a", "-").to_string(col_space=MIN_COLUMN_WIDTH)


def _format_finding(finding: Finding) -> str:
    text = escape_controls(f"- {finding.format_text()}")
    return textwrap.fill(text, LINE_WIDTH, subsequent_indent="  ")
