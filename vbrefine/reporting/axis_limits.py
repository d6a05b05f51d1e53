"""Axis limits that keep the bulk of a heavy-tailed sample visible."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from vbrefine.arrays import Array
from vbrefine.reporting.section import GUIDE_COLOUR

# Widths of the central 80% by which an axis may extend beyond it. For a normal that is 6.4 sd from the mean.
MAX_EXTENSION = 2.0


def compute_robust_limits(samples: Iterable[Array]) -> tuple[float, float]:
    """Return the range that covers every one of `samples`, except for its extreme and non-finite values."""
    limits = []
    for sample in samples:
        if len(finite := sample[np.isfinite(sample)]):
            lower, upper = np.quantile(finite, [0.1, 0.9], method="nearest")
            extension = MAX_EXTENSION * (upper - lower) or np.inf  # ties say nothing about the scale
            limits += [max(finite.min(), lower - extension), min(finite.max(), upper + extension)]
    return min(limits), max(limits)


def limit_axis(axes: Axes, axis_name: str, samples: Iterable[Array]) -> None:
    """Restrict the axis "x" or "y" to the robust limits of `samples`, and label how much it then omits."""
    samples = list(samples)
    lower, upper = compute_robust_limits(samples)
    values = np.concatenate(samples)
    if omitted_count := int(np.sum((values < lower) | (values > upper))):
        axes.set(**{f"{axis_name}lim": (lower, upper)})
        note = f"{omitted_count:,} beyond the {axis_name}-axis"
        x, alignment = (0, "left") if axis_name == "x" else (1, "right")
        axes.text(
            x,
            1,
            note,
            transform=axes.transAxes,
            ha=alignment,
            va="bottom",
            fontsize="x-small",
            color=GUIDE_COLOUR,
        )
