"""The argparse definition of the command line. It imports no third-party library, so that --help is fast."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from vbrefine.inference.registry import FAMILIES, METHODS
from vbrefine.terminal import escape_controls

EXIT_STATUS_HELP = "exit status: 0 trusted, 3 not trusted, 1 error, 2 bad arguments"


class EscapingParser(argparse.ArgumentParser):
    """Escapes control characters in error messages, which quote the arguments."""

    def error(self, message: str) -> NoReturn:
        super().error(escape_controls(message))


class ModelFile(NamedTuple):
    """The value of a MODEL.py[:NAME] argument."""

    path: Path
    name: str | None


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _parse_model_file(text: str) -> ModelFile:
    path, _, name = text.rpartition(":")
    # A colon may also be part of the path, as a Windows drive's is.
    if path and name.isidentifier():
        return ModelFile(_parse_path(path), name)
    return ModelFile(_parse_path(text), None)


def _make_number_parser(
    number_type: type[int] | type[float], description: str, exclusive_minimum: float = 0
) -> Callable[[str], float]:
    """Return an argparse `type` that accepts a finite `number_type` above `exclusive_minimum`."""

    def parse_number(text: str) -> float:
        try:
            if exclusive_minimum < (value := number_type(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {description}, not {text!r}")

    return parse_number


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(values := json.loads(text), dict):
            return values
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"""must be a JSON object such as '{{"mu": 1.5}}', not {text!r}""")


_COUNT_ARGUMENT: dict[str, Any] = {
    "type": _make_number_parser(int, "a positive whole number"),
    "metavar": "N",
}
_POSITIVE_ARGUMENT: dict[str, Any] = {"type": _make_number_parser(float, "a positive number"), "metavar": "N"}
_FILE_ARGUMENT: dict[str, Any] = {"type": _parse_path, "metavar": "FILE"}
_MODEL_ARGUMENT: dict[str, Any] = {"type": _parse_model_file, "metavar": "MODEL.py[:NAME]"}

# The `add_argument` settings for each parameter of `refine`. An omitted option keeps `refine`'s default.
REFINE_OPTIONS: dict[str, dict[str, Any]] = {
    "family": {"help": f"auto, {', '.join(FAMILIES)}; or with options, as in 'LowRank(rank=8)'"},
    "method": {"help": f"auto, {', '.join(METHODS)}; or with options, as in 'HMC(target_accept=0.95)'"},
    "target_ess": {**_POSITIVE_ARGUMENT, "help": "the minimum bulk and tail ESS"},
    "draws": {**_COUNT_ARGUMENT, "help": "the minimum number of draws per chain"},
    "chains": {**_COUNT_ARGUMENT, "help": "the minimum number of chains"},
    "initvals": {"type": _parse_json_object, "metavar": "JSON", "help": "initial values for the fit"},
    "start": {**_FILE_ARGUMENT, "help": "a saved result to continue from"},
    "store": {**_FILE_ARGUMENT, "help": "a checkpoint file; repeating the command resumes from it"},
    "var_names": {"nargs": "*", "metavar": "NAME", "help": "the deterministic variables to store"},
    "log_likelihood": {"action": "store_true", "help": "add the pointwise log likelihood, for LOO"},
    "log_prior": {"action": "store_true", "help": "add the log prior, for a sensitivity analysis"},
    "max_time": {
        **_POSITIVE_ARGUMENT,
        "metavar": "SECONDS",
        "help": "stop after this time, with a partial, untrusted result",
    },
    "backend": {"help": "how a PyMC model is evaluated: auto, numpy, jax or pytensor"},
    "cores": {**_COUNT_ARGUMENT, "help": "the maximum number of threads"},
    "random_seed": {
        "type": _make_number_parser(int, "a whole number, 0 or more", exclusive_minimum=-1),
        "metavar": "N",
        "help": "the same seed gives the same draws",
    },
    "progressbar": {"action": argparse.BooleanOptionalAction, "help": "show progress in a terminal"},
}


def build_parser() -> argparse.ArgumentParser:
    parser = EscapingParser(
        "vbrefine",
        description="Fit a model, check the fit, and refine it as far as needed.",
        epilog=EXIT_STATUS_HELP,
        suggest_on_error=True,
    )
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_subcommand(name: str, description: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            name, help=description, description=description, epilog=EXIT_STATUS_HELP
        )
        subparser.add_argument("--traceback", action="store_true", help="print the traceback of an error")
        return subparser

    run_parser = add_subcommand("run", "refine a model, and save the result")
    run_parser.add_argument(
        "model",
        **_MODEL_ARGUMENT,
        help="NAME is a model, or a function that returns one (default: the file's only model)",
    )
    run_parser.add_argument(
        "--out", **_FILE_ARGUMENT, help="where to save the result (default: the store, or else MODEL.nc)"
    )
    run_parser.add_argument("--report", **_FILE_ARGUMENT, help="also write an HTML report")
    refine_group = run_parser.add_argument_group("refine's options")
    for name, settings in REFINE_OPTIONS.items():
        refine_group.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **settings)

    report_parser = add_subcommand("report", "write the HTML report of a saved result")
    report_parser.add_argument("result", type=_parse_path, metavar="RUN.nc")
    report_parser.add_argument("--out", **_FILE_ARGUMENT, help="where to write it (default: RUN.html)")
    report_parser.add_argument("--model", **_MODEL_ARGUMENT, help="the result's model, for predictive checks")

    summary_parser = add_subcommand("summary", "print the verdict and the stages of a saved result")
    summary_parser.add_argument("result", type=_parse_path, metavar="RUN.nc")
    summary_parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    return parser
