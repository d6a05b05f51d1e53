"""Fits a latent Gaussian model, by alternating between its sites and its hyperparameters.

As in INLA (Rue, Martino and Chopin 2009), the latents are integrated out to give the hyperparameters'
marginal density. Here an importance-weighted ELBO on fixed draws estimates that, with the exact density.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, Rng, compute_squared_norms, log_sum_exp, split_into_slices
from vbrefine.distributions.mixture import NEGLIGIBLE_LOG_MASS, MixtureComponent
from vbrefine.distributions.moment_matching import make_gaussian_component
from vbrefine.errors import UnsuitableFamilyError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.evaluation.prior_draws import sample_prior_points
from vbrefine.latent.assembly import get_analysis
from vbrefine.latent.conditional import ConditionalGaussians
from vbrefine.latent.conditional_map import ConditionalMaps
from vbrefine.latent.distribution import LatentGaussianDistribution
from vbrefine.optimize.difference_newton import NewtonState, apply_newton_step, create_newton_state
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.vi.elbo import compute_gaussian_entropy
from vbrefine.vi.hyperparameters import Node, collect_nodes, fit_mixture
from vbrefine.vi.latent_sites import SiteFit, fit_sites

logger = logging.getLogger(__name__)


class LatentFitConfig(NamedTuple):
    """Distances are in sd of the hyperparameters. The values are empirical."""

    # The antithetic pairs of latents cost about as much as their map does, within these counts.
    pair_count_range: tuple[int, int] = (2, 16)
    map_overhead_nanoseconds: float = 1.5e5
    nanoseconds_per_latent: float = 20.0  # of a draw, besides its solve and its density
    max_step_count: int = 40
    refit_distance: float = 1.0  # from where the sites were fitted
    steps_per_refit: int = 3
    same_mode_distance: float = 2.0
    line_draw_count: int = 8  # prior values of each hyperparameter, tried one at a time
    prior_draw_count: int = 16
    # The searches for other modes cost about this many nanoseconds of factorisations, within these counts.
    search_nanoseconds: float = 3e8
    search_count_range: tuple[int, int] = (1, 6)
    site_test_distance: float = 2.0
    max_site_loss: float = 2.0  # nats of ELBO; above this, each point gets sites of its own
    newton_step_count: int = 4  # to fit those
    line_point_count: int = 9  # between two modes
    min_barrier: float = 1.0  # nats
    max_unresolved_log_mass: float = -4.0  # of a node beside which the factorisation fails
    min_resolved_depth: float = 7.0  # nats below the mode, that the density must reach before such a failure
    batch_size: int = 64  # hyperparameter points whose latents are in memory at once
    scale_draw_count: int = 32


LATENT_FIT = LatentFitConfig()


@dataclass(frozen=True)
class MarginalObjective:
    """A lower bound on the hyperparameters' log marginal density.

    `draws` are whitened latents and then their negatives, or a single one. Averaging within each pair cancels
    the odd errors. The plain ELBO would be far too low wherever a few draws are.
    """

    evaluator: DensityEvaluator
    conditionals: ConditionalGaussians
    draws: Array

    def __call__(self, hyperparameters: Array) -> Array:
        batches = split_into_slices(len(hyperparameters), LATENT_FIT.batch_size)
        return np.concatenate([self._evaluate_batch(hyperparameters[rows]) for rows in batches])

    def _evaluate_batch(self, hyperparameters: Array) -> Array:
        structure, draw_count, log_jacobians = (
            self.conditionals.structure,
            len(self.draws),
            np.empty(len(hyperparameters)),
        )

        def transform_draws(indices: Array, maps: ConditionalMaps) -> Array:
            log_jacobians[indices] = maps.log_jacobians
            return maps.forward(np.tile(self.draws, (len(indices), 1))).reshape(len(indices), draw_count, -1)

        latents = np.concatenate(self.conditionals.apply(hyperparameters, transform_draws))
        log_p = self.evaluator.density(
            structure.join_points(hyperparameters.repeat(draw_count, axis=0), latents)
        )
        log_ratios = log_p.reshape(-1, draw_count) + compute_squared_norms(self.draws) / 2
        # Two pairs form one group: the larger of two noisy means would tilt the density more than their mean.
        group_count = draw_count // 2 if draw_count > 4 else 1
        means = log_ratios.reshape(len(log_ratios), -1, group_count).mean(axis=1)
        log_means = log_sum_exp(means, axis=1) - np.log(group_count)
        return log_means + log_jacobians + structure.latent_count * LOG_2PI / 2


class Mode(NamedTuple):
    state: NewtonState
    sites: SiteFit
    objective: MarginalObjective

    @property
    def log_mass(self) -> float:
        return Node.from_value(self.state.point, self.state.factor, self.state.value).log_mass

    def compute_distance(self, point: Array) -> float:
        return float(np.linalg.norm(np.linalg.solve(self.state.factor, point - self.state.point)))


class LatentFit(NamedTuple):
    component: MixtureComponent
    sites: SiteFit
    is_log_concave: bool  # in the latents, given the hyperparameters
    mode_count: int


class LatentGaussianFitter:
    """Its methods raise UnsuitableFamilyError if one set of sites cannot describe the posterior."""

    def __init__(self, evaluator: DensityEvaluator, structure: LatentStructure, rng: Rng) -> None:
        self._evaluator, self._structure, self._rng = evaluator, structure, rng
        draws = rng.standard_normal((_select_pair_count(evaluator, structure), structure.latent_count))
        self._draws, self._is_quadratic = np.vstack([draws, -draws]), False
        self._newton_step_count = 0

    def fit(self, starts: Array, trace: OptimizationTrace) -> OptimizationResult[LatentFit]:
        """Fit from the first of the flat points `starts`. The others' hyperparameters are tried for modes."""
        structure, sites = self._structure, fit_sites(self._evaluator, self._structure, starts[0], self._rng)
        pattern = get_analysis(structure).sites
        self._is_quadratic, _ = pattern.inspect_curvature(structure, sites.conditionals.expansion)
        draws = self._draws
        if self._is_quadratic:  # the ELBO is then the exact marginal density, on any draws
            self._draws = self._draws[:1]  # not zeros, which would overrate a displaced map
        if not (first := self._maximize(sites, trace)).state.converged:
            raise UnsuitableFamilyError("the hyperparameters did not converge")
        main, *others = modes = self._search_modes(first, starts)
        if self._is_quadratic:  # the secants were sized for the start
            with suppress(UnsuitableFamilyError):
                sites = self._refit_sites(main.objective, main.state.point)
                main = Mode(main.state, sites, self._create_objective(sites))
        elif self._compute_site_loss(main, others) > LATENT_FIT.max_site_loss:
            logger.debug("the sites are refitted for each value of the hyperparameters")
            self._newton_step_count = LATENT_FIT.newton_step_count
            main = self._maximize(main.sites, trace)
            if self._compute_site_loss(main, others) > LATENT_FIT.max_site_loss and others:
                raise UnsuitableFamilyError(
                    "the hyperparameters have modes with different sites",
                    (mode.sites.get_centre() for mode in modes),
                )
            modes = [main, *others]
        nodes = [node for mode in modes for node in collect_nodes(main.objective, mode.state)]
        self._require_resolved_nodes(main, nodes)
        objective, shared = (
            main.objective,
            main.objective.conditionals.with_grid(main.state.factor, self._rng),
        )
        if shared.cell_axes is not None:
            objective = MarginalObjective(self._evaluator, shared, draws)  # a shared map is not exact
        distribution = LatentGaussianDistribution(fit_mixture(objective, nodes, self._rng), shared)
        _, is_log_concave = pattern.inspect_curvature(structure, main.sites.conditionals.expansion)
        fit = LatentFit(
            self._build_component(main, distribution), main.sites, is_log_concave, _count_modes(main, others)
        )
        return OptimizationResult(fit, main.state.converged)

    def _create_objective(self, sites: SiteFit) -> MarginalObjective:
        conditionals = sites.conditionals
        expansion = replace(conditionals.expansion, newton_step_count=self._newton_step_count)
        return MarginalObjective(self._evaluator, replace(conditionals, expansion=expansion), self._draws)

    def _compute_site_loss(self, main: Mode, others: list[Mode]) -> float:
        """Return the most ELBO that the main mode's sites lose, at other modes and two sd along each axis."""
        losses = [mode.state.value - main.objective(mode.state.point[None])[0] for mode in others]
        if not self._newton_step_count:
            axes = LATENT_FIT.site_test_distance * main.state.factor.T
            points = main.state.point + np.vstack([axes, -axes])
            conditionals = main.objective.conditionals
            expansion = replace(conditionals.expansion, newton_step_count=LATENT_FIT.newton_step_count)
            conditionals = replace(conditionals, expansion=expansion)
            refitted = replace(main.objective, conditionals=conditionals)(points)
            is_relevant = refitted > main.state.value - NEGLIGIBLE_LOG_MASS
            losses += [*(refitted - main.objective(points))[is_relevant]]
            logger.debug("fixed sites lose %s nats", np.round(losses, 1))
        return max(losses, default=0.0)

    def _compute_centre(self, objective: MarginalObjective, hyperparameters: Array) -> Array:
        latents = objective.conditionals.build_maps(hyperparameters[None]).forward(0 * self._draws[:1])
        return self._structure.join_points(hyperparameters, latents)[0]

    def _refit_sites(self, objective: MarginalObjective, hyperparameters: Array) -> SiteFit:
        return fit_sites(
            self._evaluator, self._structure, self._compute_centre(objective, hyperparameters), self._rng
        )

    def _maximize(self, sites: SiteFit, trace: OptimizationTrace) -> Mode:
        objective, fitted_point = self._create_objective(sites), sites.conditionals.expansion.hyperparameters
        mode = Mode(create_newton_state(objective, fitted_point), sites, objective)
        for step_count in range(1, LATENT_FIT.max_step_count + 1):
            mode = mode._replace(state=(state := apply_newton_step(mode.objective, mode.state)))
            trace.append_step(
                mode.log_mass + compute_gaussian_entropy(0, len(state.point)),
                self._compute_centre(mode.objective, state.point),
            )
            is_stale = (
                not self._is_quadratic and mode.compute_distance(fitted_point) > LATENT_FIT.refit_distance
            )
            if is_stale and (state.converged or step_count % LATENT_FIT.steps_per_refit == 0):
                sites, fitted_point = self._refit_sites(mode.objective, state.point), state.point
                objective = self._create_objective(sites)
                mode = Mode(
                    state._replace(value=objective(state.point[None])[0], converged=False), sites, objective
                )
            elif state.converged:
                break
        logger.debug("the hyperparameters reached %s in %d steps", mode.state.point, step_count)
        if not np.isfinite(mode.log_mass):
            raise UnsuitableFamilyError("the Gaussian approximation leaves the latents' support")
        return mode

    def _search_modes(self, first: Mode, starts: Array) -> list[Mode]:
        """Return the modes whose mass is not negligible, the heaviest first."""
        modes = [first]
        for point in self._select_search_starts(first, starts):
            best = max(modes, key=lambda mode: mode.log_mass)
            state = create_newton_state(best.objective, point)
            for _ in range(LATENT_FIT.max_step_count):
                if state.converged or state.value == -np.inf or _is_known(state.point, modes):
                    break
                state = apply_newton_step(best.objective, state)
            if np.isfinite(state.value) and not _is_known(state.point, modes):
                mode = best._replace(state=state)
                # Far out on a plateau no sites can be fitted, and those of the best mode must serve.
                with suppress(UnsuitableFamilyError):
                    mode = self._maximize(self._refit_sites(best.objective, state.point), OptimizationTrace())
                if not _is_known(mode.state.point, modes):
                    modes.append(mode)
        modes.sort(key=lambda mode: -mode.log_mass)
        return [mode for mode in modes if mode.log_mass > modes[0].log_mass - NEGLIGIBLE_LOG_MASS]

    def _select_search_starts(self, mode: Mode, starts: Array) -> Array:
        """Return the user's starts, maxima along each axis of the prior, and the best prior draws."""
        config, indices, centre = LATENT_FIT, self._structure.hyper_indices, mode.state.point
        draws = sample_prior_points(self._evaluator, starts[0], config.prior_draw_count, self._rng)[
            :, indices
        ]
        selected = [*starts[1:, indices]]
        for index, quantiles in enumerate(
            np.quantile(draws, np.linspace(0, 1, config.line_draw_count), axis=0).T
        ):
            line = np.tile(centre, (len(quantiles) + 1, 1))
            line[:, index] = np.sort(np.append(quantiles, centre[index]))
            values = np.r_[-np.inf, mode.objective(line), -np.inf]
            selected += [*line[(values[1:-1] > values[:-2]) & (values[1:-1] > values[2:])]]
        step_cost = len(indices) * (len(indices) + 1) * get_analysis(self._structure).cost_nanoseconds
        count = np.clip(
            int(config.search_nanoseconds / (config.max_step_count * step_cost / 4)),
            *config.search_count_range,
        )
        return np.vstack([*selected, draws[np.argsort(-mode.objective(draws))[:count]]])

    def _require_resolved_nodes(self, main: Mode, nodes: list[Node]) -> None:
        """A walk also ends where float64 cannot hold the precision matrix, perhaps with mass beyond."""
        config, objective, centre = LATENT_FIT, main.objective, main.state.point
        for node in nodes[1:]:
            if node.log_mass < main.log_mass + config.max_unresolved_log_mass:
                continue
            line = np.linspace(node.point, 2 * node.point - centre, config.line_point_count)
            is_displaced = objective.conditionals.apply(line, lambda _, maps: maps.is_displaced)
            if not is_displaced.any():
                continue
            depths = main.state.value - objective(line)
            last_resolved_depth = depths[max(int(is_displaced.argmax()) - 1, 0)]
            if depths[-1] > 2 * NEGLIGIBLE_LOG_MASS and last_resolved_depth < config.min_resolved_depth:
                raise UnsuitableFamilyError(
                    "the precision matrix is singular where the posterior may have mass"
                )

    def _build_component(self, mode: Mode, distribution: LatentGaussianDistribution) -> MixtureComponent:
        """The transport is a diagonal Gaussian, for the samplers that cannot use the conditional maps."""
        structure, centre = self._structure, mode.sites.get_centre()
        latents = mode.sites.reference_map.forward(
            self._rng.standard_normal((LATENT_FIT.scale_draw_count, structure.latent_count))
        )
        (sd,) = structure.join_points(np.linalg.norm(mode.state.factor, axis=1), latents.std(axis=0)[None])
        return replace(make_gaussian_component(centre, sd), base_distribution=distribution)


def _select_pair_count(evaluator: DensityEvaluator, structure: LatentStructure) -> int:
    config, analysis = LATENT_FIT, get_analysis(structure)
    draw_cost = evaluator.cost_nanoseconds + analysis.ordering.value_count
    draw_cost += config.nanoseconds_per_latent * structure.latent_count
    map_cost = analysis.cost_nanoseconds + config.map_overhead_nanoseconds
    return int(np.clip(map_cost / (2 * draw_cost), *config.pair_count_range))


def _is_known(point: Array, modes: list[Mode]) -> bool:
    return any(mode.compute_distance(point) < LATENT_FIT.same_mode_distance for mode in modes)


def _count_modes(main: Mode, others: list[Mode]) -> int:
    """Points on the main mode's plateau are not counted."""
    lines = (
        main.objective(np.linspace(main.state.point, mode.state.point, LATENT_FIT.line_point_count))
        for mode in others
    )
    return 1 + sum(bool(line.min() < min(line[0], line[-1]) - LATENT_FIT.min_barrier) for line in lines)
