"""Reads a tree's request and a fit's family, which early files hold as `repr` text instead of JSON."""

import ast
import json
from typing import Any

import xarray as xr

from vbrefine.inference.request import Options, Request, convert_option
from vbrefine.storage.root_attrs import read_root_attrs


def read_request(tree: xr.DataTree) -> Request | None:
    """Return the request that gave `tree`, or None if it has none that can be read."""
    text = read_root_attrs(tree).get("request", "")
    return Request.from_json(text) if text.startswith("{") else convert_request_repr(text)


def read_fit_family(fit: xr.DataTree) -> Options | None:
    """Return the name and options of the family of a fit stage, or None if they cannot be read."""
    text = fit.attrs["options"]
    return json.loads(text) if text.startswith("{") else convert_family_repr(text)


def convert_request_repr(text: str) -> Request | None:
    """Convert `repr((family, method, goal, log_likelihood, entropy))`. The text is parsed, never executed."""
    try:
        match ast.parse(text, mode="eval").body:
            case ast.Tuple([family, method, ast.Call() as config, log_likelihood, seed]):
                settings = _read_keywords(config)
                return Request(
                    family=_convert_options(family),
                    method=_convert_options(method),
                    target_ess=settings["target_ess"],
                    draws=settings["draws"],
                    chains=settings["chains"],
                    deterministics=settings["deterministics"],
                    log_likelihood=bool(ast.literal_eval(log_likelihood)),
                    seed=ast.literal_eval(seed),
                )
    except SyntaxError, ValueError:  # a user's class, whose repr is not a call with literal arguments
        pass
    return None


def convert_family_repr(text: str) -> Options | None:
    """Convert text such as "LowRank(rank=2)". Return None unless it is a call with literal arguments."""
    try:
        return _convert_options(ast.parse(text, mode="eval").body)
    except SyntaxError, ValueError:
        return None


def _convert_options(node: ast.expr) -> Options | None:
    match node:
        case ast.Constant(None):
            return None
        case ast.Call(ast.Name(class_name), []):
            # In those files, each built-in `name` is the class name in lower case.
            return {"name": class_name.lower(), "options": _read_keywords(node)}
    raise ValueError(f"{ast.unparse(node)} is not an options object.")


def _read_keywords(call: ast.Call) -> dict[str, Any]:
    return {str(keyword.arg): convert_option(ast.literal_eval(keyword.value)) for keyword in call.keywords}
