"""One transition of split Hamiltonian Monte Carlo, with delayed rejection, for chains in lock-step.

HMC is due to Duane et al. (1987). The standard normal part of the whitened density is integrated exactly, as
a rotation, and only the residual gives kicks (Shahbaba et al. 2014; Casas, Sanz-Serna and Shaw 2022). The
closer q is to the posterior, the longer the steps can be, in any dimension.

Delayed rejection follows Modi, Barnett and Carpenter (2024), except that only a divergence is retried, and
not every rejection. That reduces the acceptance probability of the second stage to a reversibility test.
"""

from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng, compute_squared_norms
from vbrefine.kernels.acceptance import accept_or_reject, compute_acceptance_probabilities, select_rows
from vbrefine.kernels.coordinate import sweep_tabulated_coordinates
from vbrefine.kernels.whitened_target import ChainState, WhitenedTarget

QUARTER_PERIOD = np.pi / 2  # the integration time that maps a standard normal draw to an independent one


class IntegratorConfig(NamedTuple):
    """The values are empirical."""

    # Ranges of random factors, which prevent resonance with a period of the dynamics.
    length_jitter: tuple[float, float] = (0.7, 1.3)
    step_size_jitter: tuple[float, float] = (0.85, 1.15)
    max_step_count: int = 256  # bounds the cost of a transition when the step size collapses
    divergence_threshold: float = 50.0  # nats of energy error
    retry_substep_count: int = 4  # steps that replace each step of a divergent trajectory
    # A trajectory that ends outside the support has diverged only if its squared norm in phase space
    # exceeds `factor * initial squared norm + offset`. Otherwise it has merely crossed the boundary.
    instability_factor: float = 4.0
    instability_offset: float = 1000.0


INTEGRATOR = IntegratorConfig()


class Proposal(NamedTuple):
    """One trajectory of each chain, in whitened coordinates."""

    start: Array  # (chain, dimension)
    end: Array
    end_velocity: Array
    durations: Array  # (chain,)
    acceptance_probabilities: Array


class Trajectory(NamedTuple):
    """The end of each chain's trajectory."""

    state: ChainState
    momentum: Array
    energy_error: Array  # inf where it is not finite
    is_divergent: Array


def apply_hmc_transition(
    target: WhitenedTarget,
    state: ChainState,
    step_size: float,
    trajectory_length: float,
    rng: Rng,
    step_size_factors: Array | float = 1.0,
    retry_divergences: bool = True,
) -> tuple[ChainState, dict[str, Array], Proposal]:
    """Integrate from a fresh momentum, and accept or reject the end point.

    Args:
        target: The invariant distribution.
        state: The current state.
        step_size: The largest step before jitter, in whitened coordinates.
        trajectory_length: The integration time before jitter.
        rng: The source of randomness.
        step_size_factors: Of shape (chain, 1). They shorten each chain's steps, and so its trajectory.
        retry_divergences: Whether to apply delayed rejection.

    Returns:
        The new state; ArviZ's sample statistics, each of shape (chain,); and the first stage's proposal.
        "acceptance_rate" is that of the first stage too. It is NaN where the trajectory left the support,
        which no step size would prevent.
    """
    chain_count = len(state.points)
    trajectory_length *= rng.uniform(*INTEGRATOR.length_jitter)
    step_count = min(int(np.ceil(trajectory_length / step_size)), INTEGRATOR.max_step_count)
    jitter = rng.uniform(*INTEGRATOR.step_size_jitter, (chain_count, 1))
    step_sizes = min(trajectory_length / step_count, step_size) * jitter * step_size_factors
    reported_step_sizes = step_sizes[:, 0]
    if target.tabulated_masks.any():  # the density is not smooth in these, so they get a step size of zero
        state = sweep_tabulated_coordinates(target, state, rng)
        step_sizes = (
            step_sizes
            * ~target.tabulated_masks[0 if target.component_indices is None else target.component_indices]
        )
    momentum = rng.standard_normal(state.whitened.shape)

    proposed, end_momentum, energy_error, is_divergent = _integrate(
        target, state, momentum, step_sizes, step_count
    )
    is_outside_support = np.isinf(proposed.residual_log_density) & ~is_divergent
    acceptance_rates = np.where(is_outside_support, np.nan, compute_acceptance_probabilities(-energy_error))

    proposal = Proposal(
        state.whitened,
        proposed.whitened,
        end_momentum * (step_sizes > 0),
        reported_step_sizes * step_count,
        acceptance_rates,
    )

    if retry_divergences and is_divergent.any():
        retry = _retry_with_smaller_steps(target, state, momentum, step_sizes, step_count)
        proposed = ChainState(*select_rows(is_divergent, retry.state, proposed))
        energy_error = np.where(is_divergent, retry.energy_error, energy_error)
        is_divergent = is_divergent & retry.is_divergent
        step_count *= 2 + INTEGRATOR.retry_substep_count  # the first stage, its reversal and the retry

    new_state = ChainState(*accept_or_reject(proposed, state, -energy_error, rng.random(chain_count)))
    stats = {
        "acceptance_rate": acceptance_rates,
        "diverging": is_divergent,
        "energy": _compute_energy(state, momentum),
        "n_steps": np.full(chain_count, step_count),
        "step_size": reported_step_sizes,
    }
    return new_state, stats, proposal


def _retry_with_smaller_steps(
    target: WhitenedTarget, start: ChainState, momentum: Array, step_sizes: Array, step_count: int
) -> Trajectory:
    """Return the second-stage proposal, with an infinite energy error where it is not reversible.

    The reverse move reaches its second stage only if the original step sizes diverge from the end point too.
    """
    substep_count = INTEGRATOR.retry_substep_count
    retry = _integrate(target, start, momentum, step_sizes / substep_count, step_count * substep_count)
    is_reversible = _integrate(target, retry.state, -retry.momentum, step_sizes, step_count).is_divergent
    return retry._replace(energy_error=np.where(is_reversible, retry.energy_error, np.inf))


def _compute_energy(state: ChainState, momentum: Array) -> Array:
    return (
        compute_squared_norms(state.whitened) + compute_squared_norms(momentum)
    ) / 2 - state.residual_log_density


def _integrate(
    target: WhitenedTarget, start: ChainState, momentum: Array, step_sizes: Array, step_count: int
) -> Trajectory:
    """Apply `step_count` kick-rotate-kick steps. `step_sizes` broadcasts to (chain, continuous)."""
    cosine, sine, half_steps = np.cos(step_sizes), np.sin(step_sizes), step_sizes / 2
    initial_energy = _compute_energy(start, momentum)
    initial_squared_norm = compute_squared_norms(start.whitened) + compute_squared_norms(momentum)
    state = start
    for _ in range(step_count):
        momentum = momentum + half_steps * state.residual_gradient
        whitened = cosine * state.whitened + sine * momentum
        momentum = cosine * momentum - sine * state.whitened
        is_nonfinite = ~np.isfinite(compute_squared_norms(whitened))
        if is_nonfinite.any():  # the model must not be evaluated at NaN
            whitened[is_nonfinite], momentum[is_nonfinite] = start.whitened[is_nonfinite], np.inf
        state = target.evaluate_whitened(whitened, start)
        momentum = momentum + half_steps * state.residual_gradient

    energy_error = _compute_energy(state, momentum) - initial_energy
    is_finite = np.isfinite(energy_error)
    energy_error = np.where(is_finite, energy_error, np.inf)
    max_squared_norm = INTEGRATOR.instability_factor * initial_squared_norm + INTEGRATOR.instability_offset
    is_stable = compute_squared_norms(state.whitened) + compute_squared_norms(momentum) < max_squared_norm
    has_crossed_boundary = np.isinf(state.residual_log_density) & is_stable
    is_divergent = (energy_error > INTEGRATOR.divergence_threshold) & ~has_crossed_boundary
    # The end state must be finite for a reversal to start from it. Its density still shows the support.
    end = ChainState(*select_rows(is_finite, state, start))
    end = end._replace(residual_log_density=state.residual_log_density)
    return Trajectory(end, momentum, energy_error, is_divergent)
