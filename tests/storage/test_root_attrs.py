"""A result stays usable after a library replaces its root attributes, as pymc-marketing does."""

import numpy as np
import pytest

import exact
import vbrefine as vb
from vbrefine.storage.root_attrs import BACKUP_ATTRIBUTE, back_up_root_attrs

HOST_ATTRS = {"host": "pymc-marketing"}


@pytest.fixture(scope="module")
def original():
    return exact.refine_quietly(exact.build_gaussian_density(np.zeros(2), np.eye(2)), target_ess=100)


@pytest.fixture
def tree(original):
    tree = original.copy()
    back_up_root_attrs(tree)
    tree.attrs = HOST_ATTRS
    return tree


def test_load_restores_root_attrs(tree, original, tmp_path):
    vb.save(tree, tmp_path / "run.nc")
    assert vb.load(tmp_path / "run.nc").attrs == HOST_ATTRS | original.attrs


def test_resample_and_initvals_accept_result(tree, original):
    assert vb.resample(tree, 8).attrs == HOST_ATTRS | vb.resample(original, 8).attrs
    assert len(vb.initvals(tree, 2)) == 2
    assert tree.attrs == HOST_ATTRS


def test_backup_of_verdict_is_not_copied_to_new_result(tree):
    assert BACKUP_ATTRIBUTE not in vb.resample(tree, 8, replace=False)["stages"].attrs
    assert BACKUP_ATTRIBUTE in tree["stages"].attrs


def test_result_without_backup_is_rejected(tree):
    del tree["stages"].attrs[BACKUP_ATTRIBUTE]
    with pytest.raises(ValueError, match="not a vbrefine result"):
        vb.initvals(tree, 2)
