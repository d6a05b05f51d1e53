"""k-means++ seeding (Arthur and Vassilvitskii 2007) of a mixture's components.

Components that start identical remain so under CAVI. Here the squared distance of k-means++ is replaced by
a row's expected log density deficit, so that seeding applies to any conjugate likelihood.
"""

from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.conjugate.coordinate_ascent import CoordinateAscentState, sweep_factors
from vbrefine.conjugate.joint import LogJoint
from vbrefine.conjugate.terms import MomentsByLatent


class SeedingConfig(NamedTuple):
    # Rows compared to detect identical components. Distinct components differ on almost any row.
    compared_row_count: int = 256
    # Decimal places of that comparison, to disregard rounding.
    compared_decimals: int = 8
    # Relative to a seed row's weight, and divided among all rows. Keeps unseeded components proper.
    background_weight: float = 1e-6
    # Nats added to each row's deficit, so that the sampling probabilities have a positive sum.
    min_deficit: float = 1e-12
    # Fraction of each hard assignment that is divided among all components, so that none is empty.
    assignment_smoothing: float = 0.001


SEEDING_CONFIG = SeedingConfig()


def get_indicator_names(joint: LogJoint) -> list[str]:
    """Return the discrete latents with several elements, which are treated as mixture indicators."""
    return [
        name for name, latent in joint.latents.items() if latent.support == "discrete" and latent.size > 1
    ]


def has_identical_components(joint: LogJoint, moments: MomentsByLatent) -> bool:
    """Return whether two components have the same log density on every row, up to a constant."""
    config, moments = SEEDING_CONFIG, _set_uniform_assignments(joint, moments)
    for name in get_indicator_names(joint):
        logits = joint.compute_coefficients(name, moments)["indicator"]
        contrasts = np.round(logits[:, : config.compared_row_count] - logits[:, :1], config.compared_decimals)
        if len(np.unique(contrasts, axis=0)) < len(contrasts):
            return True
    return False


def seed_components(joint: LogJoint, moments: MomentsByLatent, rng: Rng) -> CoordinateAscentState:
    """Assign the rows to randomly seeded components, and fit the continuous latents to those assignments."""
    discrete_names = [name for name, latent in joint.latents.items() if latent.support == "discrete"]
    moments = dict(sweep_factors(joint, _set_uniform_assignments(joint, moments), discrete_names).moments)
    smoothing = SEEDING_CONFIG.assignment_smoothing
    for name in get_indicator_names(joint):
        logits = _sample_seed_logits(joint, name, moments, rng)
        assignments = (1 - smoothing) * _compute_hard_assignments(logits) + smoothing / len(logits)
        moments[name] = {"indicator": assignments}
    # The second sweep updates the locations under scales that reflect the assignments.
    first_sweep = sweep_factors(joint, moments, discrete_names)
    return CoordinateAscentState(sweep_factors(joint, first_sweep.moments, discrete_names).moments)


def _sample_seed_logits(joint: LogJoint, name: str, moments: MomentsByLatent, rng: Rng) -> Array:
    """Fit each component of the indicator `name` to one row that the preceding components fit poorly.

    Returns:
        The indicator's logits under the seeded components, of shape (components, rows).
    """
    config, (component_count, row_count) = SEEDING_CONFIG, moments[name]["indicator"].shape
    parameter_names = {
        other for other in joint.get_neighbours(name) if joint.latents[other].support != "discrete"
    }
    location_names = {other for other in parameter_names if joint.latents[other].support == "real"}
    fixed_names = joint.latents.keys() - (location_names or parameter_names)
    # A location tolerates a heavily weighted seed row. A rate or a probability would move to its boundary.
    seed_weight = row_count / component_count if location_names else 1.0
    row_weights = joint.latents[name].row_weights
    if row_weights is None:
        row_weights = np.ones(row_count)
    sampling_weights, assignments = row_weights, np.zeros((component_count, row_count))
    for component in range(component_count):
        seed_row = rng.choice(row_count, p=sampling_weights / sampling_weights.sum())
        assignments[component, seed_row] = seed_weight
        smoothed = assignments + config.background_weight * seed_weight / row_count
        seeded = sweep_factors(joint, {**moments, name: {"indicator": smoothed}}, fixed_names)
        logits = joint.compute_coefficients(name, seeded.moments)["indicator"]
        best_logits = logits[: component + 1].max(axis=0)
        sampling_weights = row_weights * (best_logits.max() - best_logits + config.min_deficit)
    return logits


def _set_uniform_assignments(joint: LogJoint, moments: MomentsByLatent) -> MomentsByLatent:
    uniform: MomentsByLatent = {
        name: {"indicator": np.full((len(latent.values), latent.size), 1 / len(latent.values))}
        for name, latent in joint.latents.items()
        if latent.support == "discrete"
    }
    return {**moments, **uniform}


def _compute_hard_assignments(logits: Array) -> Array:
    """Assign each row to the component with the largest logit, dividing ties equally."""
    is_maximum = logits == logits.max(axis=0)
    return is_maximum / is_maximum.sum(axis=0)
