"""The arguments of the many fits that cross-validation and calibration make."""

from typing import Any

from vbrefine.inference.driver import CallArguments


def build_fit_arguments(**options: Any) -> CallArguments:
    """Return the arguments of fits that return only the free variables. `options` supplies the others."""
    defaults: dict[str, Any] = dict.fromkeys(("model", "draws", "chains", "initvals", "max_time", "executor"))
    return CallArguments(**defaults | options, var_names=(), log_likelihood=False, backend="auto")
