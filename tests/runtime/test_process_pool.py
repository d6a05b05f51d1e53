import os
import subprocess
import sys
import threading
import time
import warnings

import pytest

from vbrefine.runtime import process_pool
from vbrefine.runtime.process_pool import ProcessPool, select_worker_count

# It has no `__main__` guard, and its workers are forked until JAX has computed anything.
SCRIPT = """
import os, arviz, jax.numpy, numpy as np, pymc as pm, vbrefine as vb
from vbrefine.runtime.process_pool import select_worker_count
with pm.Model() as model:
    pm.Normal("response", pm.Normal("mu"), observed=pm.Data("y", np.zeros(3)))
datasets = {index: {"y": np.full(3, index / 4)} for index in range(16)} | {"typo": {"z": 0}}
forks = []
os.register_at_fork(after_in_parent=lambda: forks.append(1))
parallel, serial = (vb.refine_many(model, datasets, cores=cores, random_seed=1) for cores in (2, 1))
print(len(forks), list(parallel) == list(datasets), type(parallel.pop("typo")).__name__)
print(all(tree.posterior.equals(serial[name].posterior) for name, tree in parallel.items()))
jax.numpy.zeros(1)
print(select_worker_count(16, 2))
"""


def test_forked_workers_give_the_same_results_as_one_process():
    completed = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert completed.stdout.split() == ["2", "True", "ModelError", "True", "0"], completed.stderr


def test_new_interpreters_return_results_warnings_and_failures(monkeypatch):
    monkeypatch.setattr(process_pool, "_can_fork", lambda: False)
    parent_id = os.getpid()

    def run_item(item):
        if item == "wait":
            time.sleep(0.05 * (os.getpid() == parent_id))
        elif item == "warn":
            warnings.warn("from a worker", stacklevel=1)
        elif item == "raise":
            raise KeyError(item)
        elif item == "exit" and os.getpid() != parent_id:
            os._exit(1)
        return os.getpid()

    # The parent takes the first items, until a worker is ready. A lock cannot be pickled.
    items = dict.fromkeys(range(1000), "wait") | {name: name for name in ("warn", "raise", "exit")}
    items |= {"unpicklable": threading.Lock(), "last": "wait"}
    with pytest.warns(UserWarning, match="from a worker"), ProcessPool(run_item, 2) as pool:
        outcomes = dict(pool.map_items(items))
    assert outcomes.keys() == items.keys()
    assert outcomes[0] == outcomes["unpicklable"] == parent_id != outcomes["warn"]
    assert (type(outcomes["raise"]), type(outcomes["exit"])) == (KeyError, ChildProcessError)
    assert isinstance(outcomes["last"], int)
    with pytest.raises(ProcessLookupError):
        os.kill(outcomes["warn"], 0)


@pytest.mark.parametrize(
    ("can_fork", "item_count", "core_count", "expected"),
    [(True, 15, 8, 0), (True, 24, 8, 3), (True, 1000, 1, 0), (False, 100, 8, 0), (False, 1000, 8, 8)],
)
def test_workers_start_only_where_they_pay(monkeypatch, can_fork, item_count, core_count, expected):
    monkeypatch.setattr(process_pool, "_can_fork", lambda: can_fork)
    assert select_worker_count(item_count, core_count) == expected
