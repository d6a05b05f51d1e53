"""The conditional Gaussians of the latents at any hyperparameters, from one set of sites."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng, compute_squared_norms
from vbrefine.deadline import check_deadline
from vbrefine.latent.assembly import AssemblyMap, build_assembly_map, get_analysis
from vbrefine.latent.conditional_map import ConditionalMaps
from vbrefine.latent.sites import EntryClasses, Expansion
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.threads import map_on_cores

logger = logging.getLogger(__name__)

# Where the factorisation fails, each offset from the expansion's hyperparameters is clipped to these in turn.
RETRY_LIMITS = (16, 8, 4, 2, 1)
NEWTON_TOLERANCE = 2.0  # the squared whitened length of a step, after which the next would be negligible
MAX_CACHED_VALUES = 2**25  # 256 MB of factors
# The maps that are built in one call: enough to amortise the interpreter's overhead. Both are empirical.
CHUNK_NANOSECONDS, MAX_CHUNK_SIZE = 1.5e7, 16
CHUNKS_PER_DEADLINE_CHECK = 16
MIN_PARALLEL_NANOSECONDS = 3e5  # of a factorisation, below which threads mostly wait for the interpreter


class GridConfig(NamedTuple):
    """Lengths are in sd of the hyperparameters. The values are empirical."""

    log_weight_variance: float = 0.08  # which costs importance sampling 8% of its efficiency
    max_width: float = 2.0
    extent: float = 4.5
    max_cell_count: int = 200
    difference_width: float = 0.05
    draw_count: int = 32


GRID = GridConfig()


@dataclass(frozen=True, eq=False)
class ConditionalGaussians:
    """`ConditionalMaps` for any hyperparameters, from the sites at `expansion`.

    Attributes:
        cell_axes: If set, its columns are the edges of a grid's cells, and the points of a cell share a map.
    """

    structure: LatentStructure
    expansion: Expansion
    cell_axes: Array | None = None

    def build_reference_map(self) -> ConditionalMaps:
        """Return the map at the expansion's own hyperparameters. Raises LinAlgError if there is none."""
        hyperparameters = self.expansion.hyperparameters[None]
        coefficients = self.structure.compute_coefficients(hyperparameters)
        maps = self._build_from_expansion(self.expansion, hyperparameters, coefficients)
        if not maps.is_valid.all():
            raise np.linalg.LinAlgError("The precision matrix is not positive definite.")
        return maps

    def build_maps(self, hyperparameters: Array) -> ConditionalMaps:
        """Return a map for each row of `hyperparameters`. It shares no array with the cache."""

        def repeat_maps(indices: Array, maps: ConditionalMaps) -> ConditionalMaps:
            return maps if self.cell_axes is None else maps.select([0] * len(indices))

        indices, batches = zip(*self._apply_to_groups(hyperparameters, repeat_maps), strict=True)
        maps = ConditionalMaps.concatenate(batches)
        return maps if self.cell_axes is None else maps.select(np.argsort(np.concatenate(indices)))

    def apply(self, hyperparameters: Array, function: Callable[[Array, ConditionalMaps], Array]) -> Array:
        """Return a result for each row of `hyperparameters`.

        `function` takes the indices of some rows, and either a map for each or one map for all. Its result
        has a row for each index, or one for all.
        """
        groups = self._apply_to_groups(hyperparameters, function)
        results = np.empty((len(hyperparameters), *(groups[0][1].shape[1:] if groups else ())))
        for indices, rows in groups:
            results[indices] = rows
        return results

    def _apply_to_groups[T](
        self, hyperparameters: Array, function: Callable[[Array, ConditionalMaps], T]
    ) -> list[tuple[Array, T]]:
        analysis, _ = get_analysis(self.structure), self._assembly_map  # built before any thread needs it
        (nodes, members), cache = self._group_by_cell(hyperparameters), self._cache
        capacity = MAX_CACHED_VALUES // analysis.ordering.value_count

        def process_cells(cells: Sequence[int]) -> list[tuple[Array, T]]:
            if self.cell_axes is None:
                return [(indices := np.array(cells), function(indices, self._build_maps(nodes[indices])))]
            if is_cached[cells[0]]:
                maps = [cache[nodes[cell].tobytes()] for cell in cells]
            else:
                batch = self._build_maps(nodes[list(cells)])
                maps = [batch.select([index]) for index in range(len(cells))]
                for cell, cell_map in zip(cells[: max(capacity - len(cache), 0)], maps, strict=False):
                    cache[nodes[cell].tobytes()] = cell_map
            groups = (np.array(members[cell]) for cell in cells)
            return [
                (indices, function(indices, cell_map)) for indices, cell_map in zip(groups, maps, strict=True)
            ]

        is_cached = np.array([node.tobytes() in cache for node in nodes], bool)
        size = int(np.clip(CHUNK_NANOSECONDS / analysis.cost_nanoseconds, 1, MAX_CHUNK_SIZE))
        old, new = (
            list(batched(np.flatnonzero(mask).tolist(), size, strict=False))
            for mask in (is_cached, ~is_cached)
        )
        is_parallel = analysis.cost_nanoseconds > MIN_PARALLEL_NANOSECONDS and len(new) > 1
        results = list[list[tuple[Array, T]]]()
        for chunks in batched([*old, *new], CHUNKS_PER_DEADLINE_CHECK, strict=False):
            check_deadline()  # a worker thread has no deadline
            results += (map_on_cores if is_parallel else map)(process_cells, chunks)
        return list(chain.from_iterable(results))

    def with_grid(self, factor: Array, rng: Rng) -> ConditionalGaussians:
        """Return a copy with the largest cells that lose little, if that saves many factorisations.

        `factor` is that of the hyperparameters' covariance. The loss is measured by the Fisher information of
        the conditional Gaussian, as the variance that sharing a map adds to a log weight.
        """
        reference, size = self.expansion.hyperparameters, len(factor)
        latents = self.build_reference_map().forward(
            rng.standard_normal((GRID.draw_count, self.structure.latent_count))
        )

        def compute_log_densities(indices: Array, maps: ConditionalMaps) -> Array:
            whitened = maps.inverse(np.tile(latents, (len(indices), 1)))
            return -compute_squared_norms(whitened).reshape(len(indices), -1) / 2

        points = reference + GRID.difference_width * np.vstack([factor.T, -factor.T])
        log_densities = self.apply(points, compute_log_densities)
        scores = np.subtract(*np.split(log_densities, 2)) / (2 * GRID.difference_width)
        if not np.isfinite(scores).all():
            return self
        informations, axes = np.linalg.eigh(np.atleast_2d(np.cov(scores)))
        # A uniform offset within a cell has a variance of a twelfth of its squared width.
        widths = np.sqrt(12 * GRID.log_weight_variance / size / np.maximum(informations, 1e-9))
        widths = np.minimum(widths, GRID.max_width)
        cell_count = np.prod(GRID.extent / widths)
        logger.debug("about %.0f cells would cover the hyperparameters", cell_count)
        return replace(self, cell_axes=factor @ axes * widths) if cell_count < GRID.max_cell_count else self

    def _group_by_cell(self, hyperparameters: Array) -> tuple[Array, list[list[int]]]:
        """Return the points at which maps are needed, and the rows of `hyperparameters` that share each."""
        if self.cell_axes is None:
            return hyperparameters, [[index] for index in range(len(hyperparameters))]
        reference, members = self.expansion.hyperparameters, defaultdict[tuple[float, ...], list[int]](list)
        cells = np.linalg.solve(self.cell_axes, (hyperparameters - reference).T).T.round()
        for index, cell in enumerate(cells.tolist()):
            members[tuple(cell)].append(index)
        # Not a matrix product, whose rounding would depend on the batch.
        offsets = np.sum(np.reshape(list(members), (-1, 1, len(reference))) * self.cell_axes, axis=2)
        return reference + offsets, list(members.values())

    def _build_maps(self, hyperparameters: Array) -> ConditionalMaps:
        """Any map that depends only on the hyperparameters is valid, so a failure costs only efficiency."""
        reference, maps = self.expansion.hyperparameters, self._build_from_classes(hyperparameters)
        coefficients = maps.coefficients.copy()  # a retry overwrites them
        has_failed, offsets = ~maps.is_valid, np.nan_to_num(hyperparameters - reference)
        for limit in RETRY_LIMITS:
            if len(failed := np.flatnonzero(~maps.is_valid)):
                points = reference + offsets[failed].clip(-limit, limit)
                maps.assign(failed, self._build_from_classes(points), np.arange(len(failed)))
        if len(failed := np.flatnonzero(~maps.is_valid)):
            maps.assign(failed, self.build_reference_map(), 0 * failed)
        maps.is_displaced[:] = has_failed
        self._apply_newton_steps(hyperparameters, coefficients, maps)
        return maps

    def _build_from_classes(self, hyperparameters: Array) -> ConditionalMaps:
        """Rescale the shared sites by one weight for each class of entries. Some maps may be invalid."""
        structure, classes, assembly_map = self.structure, self._classes, self._assembly_map
        weights = np.ones((len(hyperparameters), 1 + len(classes.representatives)))
        if len(classes.representatives):
            entries = get_analysis(structure).sites.compute_entries(
                structure, self.expansion, hyperparameters
            )
            weights[:, 1:] = entries[:, classes.representatives] / classes.constants[classes.representatives]
        coefficients = structure.compute_coefficients(hyperparameters)
        if assembly_map is not None:
            return ConditionalMaps.from_values(
                structure, coefficients, assembly_map.assemble(coefficients, weights)
            )
        entries = classes.constants * weights[:, classes.indices]
        return ConditionalMaps.from_site_entries(structure, coefficients, entries)

    def _build_from_expansion(
        self, expansion: Expansion, hyperparameters: Array, coefficients: Array
    ) -> ConditionalMaps:
        """Fit every site at `expansion`, for each row of `hyperparameters`. Some maps may be invalid."""
        structure = self.structure
        entries = get_analysis(structure).sites.compute_entries(structure, expansion, hyperparameters)
        return ConditionalMaps.from_site_entries(structure, coefficients, entries)

    def _apply_newton_steps(self, hyperparameters: Array, coefficients: Array, maps: ConditionalMaps) -> None:
        """Refit each map's sites around its mean, in place, until it converges or a factorisation fails."""
        active, current = np.arange(len(hyperparameters)), maps
        for _ in range(self.expansion.newton_step_count):
            means, centres = current.compute_means()
            expansion = replace(self.expansion, centres=centres)
            proposed = self._build_from_expansion(expansion, hyperparameters[active], coefficients[active])
            if not len(valid := np.flatnonzero(proposed.is_valid)):
                return
            maps.assign(active[valid], proposed, valid)
            proposed = proposed.select(valid)
            is_moving = ~(compute_squared_norms(proposed.inverse(means[valid])) < NEWTON_TOLERANCE)
            if not is_moving.any():
                return
            active, current = active[valid][is_moving], proposed.select(is_moving)

    @cached_property
    def _cache(self) -> dict[bytes, ConditionalMaps]:
        return {}

    @cached_property
    def _classes(self) -> EntryClasses:
        return get_analysis(self.structure).sites.classify_entries(self.structure, self.expansion)

    @cached_property
    def _assembly_map(self) -> AssemblyMap | None:
        classes = self._classes
        return None if get_analysis(self.structure).is_dense else build_assembly_map(self.structure, classes)
