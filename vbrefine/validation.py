"""Argument validation that every layer shares."""

from collections.abc import Iterable
from difflib import get_close_matches
from math import inf
from numbers import Integral
from typing import Any

MAX_LISTED_CHOICES = 12  # keeps a message readable when a model has hundreds of variables


def format_unknown_name(category: str, name: object, choices: Iterable[str]) -> str:
    """Return an error message that `name` is not among `choices`, with the closest match.

    `category` is a noun for what `name` should identify, such as "free variable".
    """
    choices = list(choices)
    message = f"Unknown {category} {name!r}."
    if not choices:
        return f"{message} There are none."
    (closest_match,) = get_close_matches(str(name), choices, n=1, cutoff=0)
    listing = ", ".join(map(repr, choices[:MAX_LISTED_CHOICES]))
    if len(choices) > MAX_LISTED_CHOICES:
        listing += ", ..."
    return f"{message} Did you mean {closest_match!r}? The choices are {listing}."


def require_positive(number_type: type, **arguments: Any) -> None:
    """Raise ValueError unless every one of `arguments` is None or a positive, finite `number_type`.

    `number_type` is `numbers.Integral` or `numbers.Real`.
    """
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, number_type) and 0 < value < inf):  # type: ignore[operator]
            description = "whole number" if number_type is Integral else "number"
            raise ValueError(f"{name} must be a positive {description}, not {value!r}.")
