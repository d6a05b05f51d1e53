"""Every script in workflows/ runs as a user would run it, and prints the expected values."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

SCRIPTS = sorted((Path(__file__).parents[1] / "workflows").glob("*.py"))

# For each script: a pattern for one line of output, and the expected values of its groups. The values come
# from quadrature or a closed form, unless a comment says otherwise. Tolerances are about 4.5 standard errors.
EXPECTED_LINES = {
    "bayes_factor_from_hmc": {
        r"dispersed: (\S+) .* trusted": approx([-27.815], abs=0.06),
        r"concentrated: (\S+) .* trusted": approx([-32.98], abs=0.06),
    },
    # The parameters that generated the data, to within three posterior standard deviations.
    "black_box_emcee": {
        r"rate +(\S+)": approx([0.4], abs=0.02),
        r"capacity +(\S+)": approx([100], abs=3),
        "trusted: ": [],
    },
    "calibrate_model": {"calibrated: ": []},
    "check_advi_fit": {
        r"importance +untrusted": [],
        r"Refined:\n.*\nintercept +(\S+) +(\S+)": approx([1.40, 0.51], abs=0.12),
        "trusted: ": [],
    },
    "compare_families_and_methods": {
        rf"{method} +(\S+) +(\S+) +trusted": approx([1.68, 0.35], abs=0.05)
        for method in ("importance", "hmc", "smc", "emcee", "metropolis")
    },
    "compare_models": {
        r"linear +trusted +(\S+)": approx([-129.30], abs=0.06),
        r"quadratic +trusted +(\S+)": approx([-84.10], abs=0.06),
        r"quartic +trusted +(\S+)": approx([-89.37], abs=0.06),
        "Highest evidence: quadratic": [],
    },
    "cross_validate_outliers": {
        r"Outlier: ELPD (\S+),": approx([-4.55], abs=0.45),
        r"ELPD of the last two sites.*: (\S+)": approx([-32.56], abs=0.3),
    },
    # The centre of the simulated cluster. Smoothing should remove much of the raw rates' error.
    "disease_map": {
        r"Family: latentgaussian\. Trusted ": [],
        r"Highest risk: row (\d+), column (\d+)": approx([4, 11], abs=1),
        r"Error of the smoothed map over that of the raw rates: (\S+)": approx([0.3], abs=0.3),
    },
    "drop_in": {
        r"2 chains of 2000 draws: rate (\S+)": approx([3.5], abs=0.13),
        "Processing complete, no problems detected": [],
        r"Bambi: slope (\S+), trusted": approx([2], abs=0.12),  # the true slope, to three posterior sds
    },
    "eight_schools": {
        r"mu +(\S+) +(\S+)": approx([4.4, 3.3], abs=0.5),
        r"P\(tau > 5\) = (\S+)": approx([0.25], abs=0.06),
        "Trusted ": [],
    },
    "eight_schools_conjugate": {
        r"M_mu = (\S+), S_mu = (\S+), M_tau = (\S+),": approx([8.096, 3.326, 9.407], abs=1e-3),
        r"exact +(\S+) +(\S+) +(\S+) +(\S+)": approx([7.93, 6.58, 11.40, 0.302], abs=0.01),
        r"fit .* (\S+)  untrusted": approx([0], abs=0.01),  # P(tau < 3), which the fit omits
        r"smc .* (\S+)  trusted": approx([0.302], abs=0.07),
        r"hmc .* (\S+)  trusted": approx([0.302], abs=0.07),
    },
    # Least-squares slopes, which the weak prior barely changes.
    "many_datasets_on_dask": {
        rf"shop_{index}: elasticity (\S+), trusted": approx([slope], abs=0.05)
        for index, slope in enumerate([-0.38, -0.1, -0.46, -0.99, -1.14, -1.48, -1.87, -1.99])
    },
    "refit_with_new_data": {
        r"50 rows: slope (\S+) \+- (\S+), trusted": approx([0.50, 0.09], abs=0.02),
        r"400 rows: slope (\S+) \+- (\S+), trusted": approx([0.55, 0.03], abs=0.011),
    },
}


def test_every_script_has_expected_output():
    assert set(EXPECTED_LINES) == {script.stem for script in SCRIPTS}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script_prints_expected_values(script, tmp_path):
    environment = os.environ | {"MPLBACKEND": "agg"}
    process = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    for pattern, expected in EXPECTED_LINES[script.stem].items():
        match = re.search(f"^{pattern}", process.stdout, re.MULTILINE)
        assert match, f"no line matches {pattern!r} in:\n{process.stdout}"
        assert [float(group) for group in match.groups()] == expected, match[0]
