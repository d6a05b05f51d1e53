"""The sampling options of a call, and the size limit on a stage's draws."""

from typing import NamedTuple

MAX_SAMPLE_VALUES = 2**27  # draws times dimension: 1 GB in float64


class SamplingConfig(NamedTuple):
    target_ess: float
    draws: int  # the minimum per chain
    chains: int
    deterministics: tuple[str, ...]  # the names of those to return
    is_family_fixed: bool  # the user chose the family, so importance sampling must not refit the proposal
    shape: tuple[int, int] | None = None  # the exact numbers of chains and draws to return, if requested
    target_accept: float | None = None  # replaces the default of every Hamiltonian sampler that runs
