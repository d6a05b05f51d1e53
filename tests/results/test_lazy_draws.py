import pickle

import numpy as np
import pytest
import xarray as xr

import vbrefine as vb


def refine_normal(**options):
    model = vb.LogDensity(
        lambda v: -(v["x"] ** 2).sum(axis=(1, 2)) / 2,
        {"x": np.zeros((2, 3))},
        gradient=lambda v: {"x": -v["x"]},
        vectorized=True,
    )
    return vb.refine(model, random_seed=1, progressbar=False, **options)


@pytest.fixture
def lazy_tree(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vbrefine.results.lazy_draws.MAX_COPIED_BYTES", 0)
        return refine_normal()


def test_posterior_is_weighted_draws_at_source_indices(lazy_tree):
    weighted = np.concatenate(lazy_tree["stages/importance/posterior"]["x"].values)
    expected, actual = weighted[lazy_tree["sample_stats"]["source"].values], lazy_tree["posterior"]["x"]
    np.testing.assert_array_equal(actual[3, 5], expected[3, 5])
    np.testing.assert_array_equal(actual[::-2, [7, 2], 1, -1], expected[::-2, [7, 2], 1, -1])
    np.testing.assert_array_equal(actual, expected)


def test_pickle_holds_one_copy_of_lazy_draws(lazy_tree):
    eager_tree = refine_normal()
    names = ["posterior", "stages/importance/posterior"]
    lazy_size, eager_size = (
        len(pickle.dumps([tree[name]["x"].variable for name in names])) for tree in (lazy_tree, eager_tree)
    )
    assert lazy_size < eager_size
    xr.testing.assert_equal(lazy_tree["posterior"], eager_tree["posterior"])


def test_edit_of_lazy_posterior_persists_and_leaves_weighted_draws(lazy_tree, tmp_path):
    weighted, expected = (
        lazy_tree["stages/importance/posterior"]["x"].copy(),
        2 * refine_normal()["posterior"]["x"],
    )
    lazy_tree["posterior"]["x"][0, 0].values[...] = 0  # a selection is a copy
    lazy_tree["posterior"]["x"].values[...] *= 2
    vb.save(lazy_tree, tmp_path / "run.nc")
    loaded = vb.load(tmp_path / "run.nc")
    xr.testing.assert_equal(loaded["posterior"]["x"], expected)
    xr.testing.assert_equal(loaded["stages/importance/posterior"]["x"], weighted)
