"""Runs jobs on a Dask cluster."""

import logging
from collections.abc import Generator, Mapping
from functools import lru_cache
from typing import Any

import cloudpickle
import xarray as xr

from vbrefine.batch.jobs import PROCESS_LOCK, Job, JobRunner, Outcome

logger = logging.getLogger(__name__)

type Outcomes[K] = Generator[tuple[K, Outcome]]

WORKER_MODEL_CACHE_SIZE = 2  # models, so that two concurrent calls do not evict each other's


def require_client(client: object) -> None:
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError("client= needs Dask: pip install 'vbrefine[dask]'") from error
    if not isinstance(client, Client):
        raise TypeError(f"client is a dask.distributed.Client, not a {type(client).__name__}.")


def run_on_cluster[K](client: Any, runner: JobRunner, jobs: Mapping[K, Job]) -> Outcomes[K]:
    from distributed import KilledWorker

    # A task, unlike scattered data, is recomputed if its worker dies.
    runner_future = client.submit(bytes, cloudpickle.dumps(runner), pure=False)
    killed_names = []
    for name, outcome in _submit_and_gather(client, runner_future, jobs):
        if isinstance(outcome, KilledWorker):
            killed_names.append(name)
        else:
            yield name, outcome
    # Dask fails every task that a dying worker had. Retried one at a time, only the faulty one fails.
    for name in killed_names:
        logger.debug("Retrying data set %r alone: its worker died", name)
        yield from _submit_and_gather(client, runner_future, {name: jobs[name]})


def _submit_and_gather[K](client: Any, runner_future: Any, jobs: Mapping[K, Job]) -> Outcomes[K]:
    """Yield outcomes as they complete. Closing the generator cancels the remaining tasks."""
    from distributed import as_completed

    pending = {}
    try:
        for name, job in jobs.items():
            try:
                pickled_job = cloudpickle.dumps(job)
            except Exception as error:  # an object's own pickling can raise anything
                yield name, error
            else:
                pending[client.submit(_run_on_worker, runner_future, pickled_job, pure=False)] = name
        for future in as_completed(list(pending), loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = error
            future.release()
            yield pending.pop(future), outcome
    finally:
        client.cancel(list(pending))


def _run_on_worker(pickled_runner: bytes, pickled_job: bytes) -> xr.DataTree:
    with PROCESS_LOCK:
        runner = _load_runner(pickled_runner)
    return runner.run_job(cloudpickle.loads(pickled_job))


@lru_cache(WORKER_MODEL_CACHE_SIZE)
def _load_runner(pickled_runner: bytes) -> JobRunner:
    """Unpickle once for each worker, which then keeps the model and what has been compiled for it."""
    return cloudpickle.loads(pickled_runner)
