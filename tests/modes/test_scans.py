"""Densities in one or two dimensions that hide their mass, each against its own quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import exact
from vbrefine.distributions.moment_matching import make_gaussian_component
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.modes.known_modes import KnownModes
from vbrefine.modes.scans import count_local_minima
from vbrefine.modes.scored_fit import ScoredFit
from vbrefine.target.adapters import create_target

TIMES = np.sort(np.random.default_rng(5).uniform(0, 30, 25))
SIGNAL = np.random.default_rng(1).normal(np.cos(2 * np.pi * TIMES / 0.45), 0.2)


def build_case(log_likelihood, size, mean=0.0, sd=2.0, nuisance=0):
    """A normal prior on x, times a likelihood that is written once for NumPy and PyTensor."""
    with pm.Model() as model:
        pm.Potential("likelihood", log_likelihood(pm.Normal("x", mean, sd, shape=size), pt))
        if nuisance:
            pm.Normal("nuisance", 1, 0.7, shape=nuisance)
    axis, step = np.linspace(-5 * sd, 5 * sd, 200_000 if size == 1 else 1500, retstep=True)
    grid = np.stack(np.meshgrid(*[mean + axis] * size)).reshape(size, -1)
    log_mass = stats.norm.logpdf(grid, mean, sd).sum(axis=0) + log_likelihood(grid, np) + size * np.log(step)
    rng = np.random.default_rng(0)
    draws = grid.T[exact.sample_grid_indices(log_mass, rng)] + rng.uniform(
        -step / 2, step / 2, (100_000, size)
    )
    return exact.Case(model, {"x": draws}, special.logsumexp(log_mass))


def compute_ring(x, xp):
    return -((xp.sqrt(x[0] ** 2 + x[1] ** 2) - 4) ** 2) / 0.02


def compute_gap(x, xp):
    """Swapping the two values changes nothing, except near the support's boundary."""
    return xp.where(abs(x[0]) < 1.5, -np.inf, 0.0)


def compute_spike(x, xp):
    return xp.log(1 + 120 * xp.exp(-((x[0] - 1) ** 2 + (x[1] - 1) ** 2) / 0.02))


def compute_sharp_period(x, xp):
    return (
        -sum((y - xp.cos(2 * np.pi * t / xp.exp(x[0]))) ** 2 for t, y in zip(TIMES, SIGNAL, strict=True))
        / 0.08
    )


def compute_two_signs(x, xp):
    return -((x[0] ** 2 - 4) ** 2 + (x[1] ** 2 - 2) ** 2) / 0.08


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    "arguments",
    [
        (compute_ring, 2),
        (compute_gap, 2, 0.3),
        (compute_spike, 2),
        (compute_sharp_period, 1, 0.0, 0.8),
        (compute_two_signs, 2, 0.3, 2.0, 30),
    ],
    ids=lambda arguments: arguments[0].__name__,
)
def test_hidden_mass_is_found(arguments, seed):
    case = build_case(*arguments)
    tree = exact.refine_quietly(case.model, random_seed=seed)
    exact.assert_trusted_and_matches_reference(tree, case)
    assert "labelling" not in tree.attrs["reason"]


def compute_rotated_signs(x, xp):
    return compute_two_signs([0.8 * x[0] + 0.6 * x[1], 0.6 * x[0] - 0.8 * x[1]], xp)


def compute_lattice(x, xp):
    return 3 * (xp.cos(2.4 * x[0] + 1.8 * x[1]) + xp.cos(1.8 * x[0] - 2.4 * x[1]))


@pytest.mark.parametrize(
    ("arguments", "seed"),
    [
        ((compute_rotated_signs, 2, 0.3, 2.0, 30), 12),
        ((compute_lattice, 2, 0.0, 1.0), 4),
        ((compute_sharp_period, 1, 0.0, 0.8), 9),
    ],
    ids=["fit between modes", "overlapping tables", "table of a distant mode"],
)
def test_table_does_not_hide_other_modes(arguments, seed):
    case = build_case(*arguments)
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(case.model, random_seed=seed), case)


@pytest.mark.parametrize(("barrier", "is_connected"), [(0, True), (30, False)])
def test_labellings_are_connected_by_saddle_far_from_any_fit(barrier, is_connected):
    """With barriers where its halves meet, the ring is two arcs that are each other's mirror image."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 5, shape=2)
        pm.Potential("likelihood", compute_ring(x, pt) - barrier * pt.exp(-((x[0] - x[1]) ** 2)))
    evaluator, rng = DensityEvaluator(create_target(model)), np.random.default_rng(0)
    known_modes = KnownModes(evaluator, rng)
    known_modes.add(
        ScoredFit.from_component(
            make_gaussian_component(np.array([0.0, 4.0]), np.array([0.3, 0.1])), evaluator, False, rng
        )
    )
    assert known_modes.build_mixture().label_symmetry.is_connected == is_connected


def test_mode_search_finds_narrow_mode_in_16_dimensions(monkeypatch):
    case = build_case(compute_sharp_period, 1, 0.0, 0.8, nuisance=15)
    for seed in range(4):
        exact.assert_trusted_and_matches_reference(exact.refine_quietly(case.model, random_seed=seed), case)
    monkeypatch.setattr("vbrefine.modes.search.ModeSearch._try_prior_scan", lambda *_: True)
    monkeypatch.setattr("vbrefine.modes.search.ModeSearch._scan_new_fits", lambda _: None)
    unscanned = (exact.refine_quietly(case.model, method="importance", random_seed=seed) for seed in range(4))
    assert any(
        exact.compute_max_z_score(tree["posterior"], case.reference) > exact.TOLERANCE for tree in unscanned
    )


@pytest.mark.parametrize("count", range(4))
def test_local_minima_are_counted(count):
    angles = np.linspace(0, 2 * np.pi * count, 200)
    assert count_local_minima(np.cos(angles) + np.random.default_rng(count).uniform(0, 0.01, 200)) == count
    assert count_local_minima(np.where(np.cos(angles) < 0, -np.inf, 0.0)) == count
