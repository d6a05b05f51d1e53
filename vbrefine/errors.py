"""Exception and warning classes."""

import os
from collections.abc import Iterable
from typing import Any

from vbrefine.terminal import escape_lines

# For `warnings.warn(skip_file_prefixes=)`, which attributes a warning to the first caller outside vbrefine.
PACKAGE_PATH_PREFIX = os.path.dirname(__file__) + os.sep


class ModelError(ValueError):
    """The model is invalid or unsupported. The message names the variable and a remedy."""

    def __str__(self) -> str:
        return escape_lines(super().__str__())


class UntrustedPosteriorWarning(UserWarning):
    """The result failed a check. `tree.attrs["reason"]` describes the failure."""


class SamplerFallbackWarning(UserWarning):
    """Inside `patch_pymc`, PyMC's own sampler runs, because the model or an argument is unsupported."""


class DeadlineExceededError(Exception):
    """`max_time` has elapsed. `refine` and `fit` catch this and return the stages computed so far."""


class UnsuitableFamilyError(Exception):
    """A fit has shown that its family cannot represent the posterior. The fit stage then uses another.

    Attributes:
        starts: Flat points in the regions that the fit found, which the next family must cover.
    """

    def __init__(self, reason: str, starts: Iterable[Any] = ()) -> None:
        super().__init__(reason)
        self.starts = list(starts)
