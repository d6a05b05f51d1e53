"""A store serves one process or thread at a time."""

import subprocess
import sys

import pymc as pm
import pytest

import exact
import vbrefine as vb
from vbrefine.storage.locking import lock_store


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=pm.Data("data", [1.0, 2.0]))
    return model


def test_locked_store_raises(model, tmp_path):
    with lock_store(tmp_path / "run.nc"), pytest.raises(BlockingIOError, match="in use"):
        exact.refine_quietly(model, store=tmp_path / "run.nc")
    with lock_store(tmp_path), pytest.raises(BlockingIOError, match="in use"):
        vb.refine_many(model, {"a": {"data": [0.0, 1.0]}}, store=tmp_path)
    assert not list(tmp_path.iterdir())


def test_lock_ends_with_its_process(model, tmp_path):
    script = (
        "import sys; from vbrefine.storage.locking import lock_store\n"
        "with lock_store(sys.argv[1]): print(flush=True); input()"
    )
    store, pipe = tmp_path / "run.nc", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script, store], stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        with pytest.raises(BlockingIOError, match="in use"):
            exact.refine_quietly(model, store=store)
        process.kill()
    exact.refine_quietly(model, store=store)
    assert [path.name for path in tmp_path.iterdir()] == ["run.nc"]
