"""The record of a call's arguments. A stored run is returned or resumed only for an equal record."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Self

import numpy as np

from vbrefine.distributions.mixture import Approximation
from vbrefine.families.base import Family
from vbrefine.families.supplied import UserApproximation
from vbrefine.refiners.base import Refiner
from vbrefine.storage.plain_json import convert_to_json
from vbrefine.target.base import Target

# Enough draws to reach a mixture component of weight 2%, within 8 MB.
MAX_DIGEST_DRAWS, MAX_DIGEST_VALUES = 256, 2**20

type Options = dict[str, Any]  # {"name": ..., "options": ...}, as `describe_options` returns

FIT_ONLY_METHOD: Options = {"name": "none", "options": {}}  # the `method` in a request from `fit`


@dataclass(frozen=True)
class Request:
    """Every argument that decides the result. The field names are part of the file format."""

    family: Options | None  # None is "auto"
    method: Options | None
    target_ess: float
    draws: int
    chains: int
    deterministics: list[str]
    log_likelihood: bool
    seed: int | None  # the entropy that `random_seed` gives
    initvals: str | None = None  # a digest
    start: str | None = None  # a digest of the approximation or initial point that a tree supplied
    log_prior: bool = False
    # The remaining fields come from `sample`.
    shape: list[int] | None = None  # the exact numbers of chains and draws to return
    target_accept: float | None = None
    include_transformed: bool = False

    def to_json(self) -> str:
        return encode_json(vars(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


def encode_json(value: Any) -> str:
    """Return canonical JSON, so that equal values give equal text."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def describe_family(family: Family | None, target: Target) -> Options | None:
    """As `describe_options`, except that a user's approximation is identified by its digest."""
    if isinstance(family, UserApproximation):
        family.validate_target(target)
        digest = compute_approximation_digest(family.approximation, target.layout.size)
        return {"name": family.name, "options": {"approximation": digest}}
    return describe_options(family)


def describe_options(algorithm: Family | Refiner | None) -> Options | None:
    """Return the name and the options of a family or a method, as JSON values."""
    if algorithm is None:
        return None
    name, cls = algorithm.name, type(algorithm)
    if not cls.__module__.startswith("vbrefine."):  # a user's subclass may inherit its name
        name = f"{name}:{cls.__qualname__}"
    values = (
        {field.name: getattr(algorithm, field.name) for field in fields(algorithm)}
        if is_dataclass(algorithm)
        else vars(algorithm)
    )
    return {"name": name, "options": convert_option(values)}


def compute_approximation_digest(approximation: Approximation, dimension: int) -> str:
    """Hash the approximation's seeded draws and its log density at them."""
    draw_count = min(MAX_DIGEST_DRAWS, max(MAX_DIGEST_VALUES // dimension, 2))
    draws = approximation.sample(draw_count, np.random.default_rng(0))
    return compute_array_digest(np.append(draws, approximation.log_density(draws)))


def compute_initvals_digest(starts: Sequence[Mapping[str, Any]]) -> str | None:
    """Hash the initial values of each start. Return None if there are no values."""
    if not any(starts):
        return None
    digests = [{name: compute_array_digest(value) for name, value in start.items()} for start in starts]
    return hashlib.sha256(encode_json(digests).encode()).hexdigest()


def compute_array_digest(values: Any) -> str:
    """Hash shape and values, so that 1, 1.0 and np.array(1.0) are equal. Strings are hashed as text."""
    array = np.asarray(values)
    content = array.astype(float).tobytes() if array.dtype.kind in "biuf" else ascii(array.tolist()).encode()
    return hashlib.sha256(repr(array.shape).encode() + content).hexdigest()


def convert_option(value: Any) -> Any:
    """Convert an option to JSON, in a way that keeps unequal options unequal."""
    return convert_to_json(value, _convert_nonstandard_option)


def _convert_nonstandard_option(value: Any) -> Any:
    if isinstance(value, float | np.floating):  # NaN or an infinity, which Python's JSON reads back
        return float(value)
    if isinstance(value, np.generic):
        return convert_option(value.tolist())
    return repr(value)  # only a user's own family or method has such options
