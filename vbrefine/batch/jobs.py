"""The job of refining one data set, which any process can run with the same result."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from threadpoolctl import ThreadpoolController

from vbrefine.batch.store import build_file_name, compute_digest, create_store_directory
from vbrefine.inference.driver import CallArguments, run_refinement
from vbrefine.inference.options import read_entropy
from vbrefine.storage.files import StrPath, save
from vbrefine.storage.locking import lock_store
from vbrefine.target.capabilities import SupportsNewData

type Outcome = xr.DataTree | Exception

# A model holds one data set at a time, and PPLs and BLAS limits keep state for the whole process.
# So the threads of a Dask worker run one at a time.
PROCESS_LOCK = threading.Lock()


@dataclass(frozen=True)
class Job:
    """What is particular to one data set."""

    data: Mapping[str, Any]
    random_seed: int | None
    store: Path | None


@dataclass(frozen=True)
class JobRunner:
    """Refines data sets with what they have in common. It is pickled before it runs any."""

    target: SupportsNewData
    arguments: CallArguments  # each job supplies `model`, `store` and `random_seed`

    @cached_property
    def _thread_pools(self) -> ThreadpoolController:
        return ThreadpoolController()

    def run_job(self, job: Job) -> xr.DataTree:
        if not isinstance(job.data, Mapping):
            raise TypeError(f"A data set is a dict of arrays by name, not a {type(job.data).__name__}.")
        # Writing every stage takes far longer than refining a small data set. So a run writes checkpoints
        # only if its file exists or max_time may stop it, and is otherwise saved once, at the end.
        has_checkpoints = job.store is not None and (
            job.store.exists() or self.arguments.max_time is not None
        )
        store = job.store if has_checkpoints else None
        with PROCESS_LOCK, self.target.with_data(job.data) as target:
            arguments = replace(self.arguments, model=target, store=store, random_seed=job.random_seed)
            tree = run_refinement(arguments, self._thread_pools)
            if job.store is not None and not has_checkpoints and not is_interrupted(tree):
                with lock_store(job.store):
                    save(tree, job.store)
        return tree


def is_interrupted(outcome: Outcome) -> bool:
    """Return whether the run caught Ctrl-C, and so returned a partial result."""
    return isinstance(outcome, xr.DataTree) and outcome.attrs["reason_code"] == "interrupted"


def create_jobs[K](
    datasets: Mapping[K, Mapping[str, Any]], random_seed: object, store: StrPath | None
) -> dict[K, Job]:
    """Return the jobs by name, sorted by shape, because data sets of equal shapes share a compilation."""
    if duplicates := [text for text, count in Counter(map(str, datasets)).items() if count > 1]:
        raise ValueError(f"Two data sets have names that read {duplicates[0]!r}. Rename one.")
    directory = None if store is None else create_store_directory(store)
    entropy = None if random_seed is None else read_entropy(random_seed)
    return {
        name: Job(
            data,
            None if entropy is None else int(compute_digest(f"{entropy}:{name!s}"), 16),
            None if directory is None else directory / build_file_name(str(name)),
        )
        for name, data in sorted(datasets.items(), key=lambda item: _describe_shapes(item[1]))
    }


def _describe_shapes(data: Mapping[str, Any]) -> str:
    try:
        return str(sorted((name, np.shape(value)) for name, value in data.items()))
    except AttributeError, TypeError, ValueError:  # the data set raises its own error when it runs
        return ""
