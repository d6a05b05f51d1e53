"""Data sets simulated from a model's prior, for simulation-based calibration."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vbrefine.arrays import Array
from vbrefine.target.base import Target


class Simulations(NamedTuple):
    """Joint draws of the free and the observed variables.

    Attributes:
        target: A version of the model whose `with_data` accepts each of `datasets`.
        points: The flat point that generated each data set, of shape (simulation, layout.size).
        datasets: The simulated observations.
    """

    target: Target
    points: Array
    datasets: Sequence[Mapping[str, Array]]
