"""Parses the value of --family or --method, such as `HMC(target_accept=0.95)`, without evaluating code."""

import ast
from collections.abc import Mapping

import vbrefine
from vbrefine.validation import format_unknown_name


def parse_options_object(text: str, class_names: Mapping[str, str]) -> object:
    """Return the options object that `text` constructs, or `text` itself if it is a plain name.

    Args:
        text: A name, or a call whose arguments are all keywords with literal values.
        class_names: `options.FAMILIES` or `options.METHODS`, whose values are the permitted classes.
    """
    if "(" not in text:
        return text
    try:
        match ast.parse(text.strip().removeprefix("vbrefine."), mode="eval").body:
            case ast.Call(ast.Name(class_name), [], keywords):
                arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
            case _:
                raise SyntaxError
    except SyntaxError, ValueError:
        raise ValueError(
            f"Cannot parse {text!r}. Write options as Name(option=value), with literal values."
        ) from None
    if class_name not in class_names.values():
        raise ValueError(format_unknown_name("options class", class_name, class_names.values()))
    return getattr(vbrefine, class_name)(**arguments)
