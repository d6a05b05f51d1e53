"""One function per subcommand. Each returns the result whose verdict determines the exit status."""

import itertools
import logging
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

import vbrefine
from vbrefine.cli.arguments import REFINE_OPTIONS
from vbrefine.cli.loading import load_model
from vbrefine.cli.options_parser import parse_options_object
from vbrefine.cli.overwrite import require_absent_or_report, require_absent_or_result
from vbrefine.cli.printing import format_json_summary, format_text_summary
from vbrefine.inference import options
from vbrefine.results.stages import UNFINISHED_REASON_CODES
from vbrefine.storage.files import require_writable
from vbrefine.storage.locking import lock_store
from vbrefine.terminal import escape_controls

logger = logging.getLogger(__name__)


def run_model(arguments: Namespace) -> xr.DataTree:
    """Execute `vbrefine run`. Paths and options are validated first, as loading the model takes seconds."""
    model_path, store_path = arguments.model.path, getattr(arguments, "store", None)
    result_path = arguments.out or store_path or Path(model_path.name).with_suffix(".nc")
    # The result may replace --start or --store. No other two paths may be equal.
    result_paths = {"--out": result_path, "--store": store_path}
    _validate_output_paths(result_paths, {"the model": model_path})
    _validate_output_paths(
        {"--report": arguments.report},
        {"the model": model_path, "--start": getattr(arguments, "start", None), **result_paths},
    )
    is_default_path = not (arguments.out or store_path)
    if is_default_path:
        require_absent_or_result(result_path)
    refine_options = _read_refine_options(arguments)

    model = load_model(arguments.model)
    if is_default_path:  # executing the model file may have written data to that path
        require_absent_or_result(result_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vbrefine.UntrustedPosteriorWarning)  # the summary prints the verdict
        tree = vbrefine.refine(model, **refine_options)

    reason_code = tree.attrs["reason_code"]
    if store_path and _is_same_file(result_path, store_path) and reason_code in UNFINISHED_REASON_CODES:
        logger.debug("Not saving over the checkpoint in %r: reason_code=%r", str(store_path), reason_code)
    else:
        _save_result(tree, result_path)
    print(format_text_summary(tree), f"\nResult: {escape_controls(result_path)}", sep="\n")
    if arguments.report is not None:
        try:
            vbrefine.report(tree, arguments.report, model, title=model_path.name)
        except Exception as error:
            error.add_note(f"The report was not written, but the result is saved in {result_path}.")
            raise
        print(f"Report: {escape_controls(arguments.report)}")
    return tree


def write_report(arguments: Namespace) -> xr.DataTree:
    """Execute `vbrefine report`."""
    tree = vbrefine.load(arguments.result)
    report_path = arguments.out or arguments.result.with_suffix(".html")
    model_path = arguments.model and arguments.model.path
    _validate_output_paths({"--out": report_path}, {"the result": arguments.result, "the model": model_path})
    if arguments.out is None:
        require_absent_or_report(report_path)
    model = None if arguments.model is None else load_model(arguments.model)
    vbrefine.report(tree, report_path, model, title=arguments.result.name)
    print(escape_controls(tree.attrs["reason"]), f"Report: {escape_controls(report_path)}", sep="\n")
    return tree


def print_summary(arguments: Namespace) -> xr.DataTree:
    """Execute `vbrefine summary`."""
    tree = vbrefine.load(arguments.result)
    print(format_json_summary(tree) if arguments.json else format_text_summary(tree))
    return tree


COMMANDS: dict[str, Callable[[Namespace], xr.DataTree]] = {
    "run": run_model,
    "report": write_report,
    "summary": print_summary,
}


def _read_refine_options(arguments: Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `refine`. Raises for an invalid family, method or start file."""
    refine_options = {name: value for name, value in vars(arguments).items() if name in REFINE_OPTIONS}
    refine_options["family"] = parse_options_object(refine_options.get("family", "auto"), options.FAMILIES)
    refine_options["method"] = parse_options_object(refine_options.get("method", "auto"), options.METHODS)
    options.read_family(refine_options["family"])
    options.read_method(refine_options["method"])
    if "start" in refine_options:
        refine_options["start"] = vbrefine.load(refine_options["start"])
    return refine_options


def _validate_output_paths(
    output_paths: Mapping[str, Path | None], protected_paths: Mapping[str, Path | None]
) -> None:
    """Raise unless all `output_paths` are writable and differ from all `protected_paths`.

    The keys describe the paths in error messages. None values are skipped.
    """
    for (option, path), (role, protected_path) in itertools.product(
        output_paths.items(), protected_paths.items()
    ):
        if path and protected_path and _is_same_file(path, protected_path):
            raise ValueError(f"{option} would overwrite {path}, which is also {role}. Use another name.")
    for path in filter(None, output_paths.values()):
        require_writable(path)


def _is_same_file(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _save_result(tree: xr.DataTree, path: Path) -> None:
    """Save `tree` to `path`. On OSError, as from a full disk, save to a temporary directory and re-raise."""
    try:
        with lock_store(path):  # another run may be using `path` as its store
            vbrefine.save(tree, path)
    except OSError as error:
        fallback_path = Path(tempfile.mkdtemp(prefix="vbrefine-")) / path.name
        vbrefine.save(tree, fallback_path)
        error.add_note(f"The result is saved in {fallback_path} instead.")
        raise
