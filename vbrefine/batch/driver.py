"""Validates a batch of data sets once, and yields each one's outcome as it completes."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from typing import Any

from vbrefine.batch.cluster import Outcomes, require_client, run_on_cluster
from vbrefine.batch.jobs import PROCESS_LOCK, JobRunner, create_jobs, is_interrupted
from vbrefine.errors import ModelError
from vbrefine.inference import options
from vbrefine.inference.driver import CallArguments
from vbrefine.inference.environment import get_core_count
from vbrefine.inference.initvals import read_initvals
from vbrefine.runtime.process_pool import ProcessPool, select_worker_count
from vbrefine.runtime.progress import Progress
from vbrefine.storage.files import load
from vbrefine.storage.locking import lock_store
from vbrefine.target.adapters import create_target
from vbrefine.target.capabilities import SupportsNewData
from vbrefine.validation import require_positive

logger = logging.getLogger(__name__)


@contextmanager
def start_batch[K](
    arguments: CallArguments, datasets: Mapping[K, Mapping[str, Any]], client: Any
) -> Iterator[Outcomes[K]]:
    """Return an iterator of names and outcomes, which ends early if Ctrl-C interrupts a local fit.

    The arguments are those of `refine_many`. No outcome is retained, and leaving the block cancels the rest.
    While the caller handles an outcome, no job runs in this process, so it may use the model.
    """
    if not isinstance(datasets, Mapping):
        raise TypeError(f"datasets is a dict of data sets by name, not a {type(datasets).__name__}.")
    if client is not None:
        require_client(client)
    require_positive(Integral, cores=arguments.cores)
    core_count = get_core_count(arguments.cores) if client is None else arguments.cores or 1
    worker_count = select_worker_count(len(datasets), core_count) if client is None else 0
    runner = _create_runner(arguments, core_count // max(worker_count, 1))
    jobs = create_jobs(datasets, arguments.random_seed, arguments.store)
    with (
        nullcontext() if arguments.store is None else lock_store(arguments.store),
        ProcessPool(runner.run_job, worker_count) as pool,  # before the display, whose thread prevents a fork
        Progress(bool(arguments.progressbar)) as progress,
        closing(pool.map_items(jobs) if client is None else run_on_cluster(client, runner, jobs)) as outcomes,
        closing(_track_outcomes(outcomes, len(jobs), progress)) as tracked_outcomes,
    ):
        yield tracked_outcomes


def _create_runner(arguments: CallArguments, core_count: int) -> JobRunner:
    """An error that every data set would raise is raised here, once."""
    require_positive(Real, max_time=arguments.max_time, target_ess=arguments.target_ess)
    target, start = create_target(arguments.model, arguments.backend), arguments.start
    options.read_sampling_config(
        target,
        arguments.target_ess,
        arguments.draws,
        arguments.chains,
        arguments.var_names,
        is_family_fixed=False,
    )
    if not isinstance(target, SupportsNewData):
        raise ModelError(
            f"refine_many cannot replace the data of a {type(arguments.model).__name__}. Pass a PyMC model "
            "whose data are pm.Data, or a NumPyroModel, or call refine for each data set."
        )
    with PROCESS_LOCK, target.with_data({}):
        job_arguments = replace(
            arguments,
            model=None,
            family=options.read_family(arguments.family) or "auto",
            method=options.read_method(arguments.method) or "auto",
            initvals=read_initvals(target, arguments.initvals),
            start=load(start) if isinstance(start, str | PathLike) else start,
            store=None,
            backend="auto",  # the target already has its back end
            cores=core_count,
            random_seed=None,
            progressbar=False,
        )
    return JobRunner(target, job_arguments)


def _track_outcomes[K](outcomes: Outcomes[K], job_count: int, progress: Progress) -> Outcomes[K]:
    for count, (name, outcome) in enumerate(outcomes, 1):
        logger.debug("Data set %r ended with a %s", name, type(outcome).__name__)
        progress.update_display(f"{count} of {job_count} data sets", count / job_count)
        with PROCESS_LOCK:
            yield name, outcome
        if is_interrupted(outcome):
            return
