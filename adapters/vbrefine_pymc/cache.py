"""Caches a model's graphs between calls, so that a call after `pm.set_data` only binds them to the data."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph import Variable

from vbrefine.target.layout import Layout
from vbrefine_pymc.analysis.log_joint import build_log_joint
from vbrefine_pymc.graph.digest import hash_graph, hash_value
from vbrefine_pymc.graph.extraction import StaticLengths, find_shared_variables, get_shape_signature
from vbrefine_pymc.graph.sparse_matrices import fold_sparse_matrices

logger = logging.getLogger(__name__)

# Shape signatures cached for `refine_many` (empirical). Other calls cache one, as each references its data.
MAX_SHAPE_SIGNATURES = 8


class GraphCache(dict[Hashable, Any]):
    """A dictionary that builds a missing value on request."""

    def get_or_build[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self:
            self[key] = build()
        return self[key]


class ModelStructure(NamedTuple):
    """The objects that a model consists of. Cached graphs refer to them, so equal copies will not do."""

    variables: list[Variable]
    transforms: list[Any]
    initial_values: list[Any]


class ModelCache(GraphCache):
    """Results that do not depend on a model's data, and a `GraphCache` for each recent shape signature.

    Attributes:
        log_joint: The log joint as PyMC builds it, with no rewrite but `fold_sparse_matrices`.
        digest: A hash of the model's graphs that excludes the values of `shared_variables`.
    """

    def __init__(self, structure: ModelStructure, log_joint: Variable, digest: bytes) -> None:
        self.structure, self.digest = structure, digest
        (self.log_joint,) = fold_sparse_matrices([log_joint])
        self.shared_variables = find_shared_variables([*structure.variables, log_joint])
        self._fixed_length_caches: dict[Hashable, GraphCache] = {}
        self._any_length_caches: dict[Hashable, GraphCache] = {}

    def get_graph_cache(self, layout: Layout, static_lengths: StaticLengths) -> GraphCache:
        """Return the cache for the current data's shape signature, and evict the least recently used."""
        if static_lengths is None:
            caches, capacity = self._fixed_length_caches, 1
        else:
            caches, capacity = self._any_length_caches, MAX_SHAPE_SIGNATURES
        signatures = (get_shape_signature(source, static_lengths) for source in self.shared_variables)
        key = (layout.blocks, *signatures)
        logger.debug("Graphs are cached for the shapes of these data: %s", key in caches)
        caches[key] = caches.pop(key, GraphCache())
        if len(caches) > capacity:
            del caches[next(iter(caches))]
        return caches[key]


_model_caches: WeakKeyDictionary[Any, ModelCache] = WeakKeyDictionary()


def get_model_cache(model: Any, is_unchanged: bool = False) -> ModelCache:
    """Return the model's cache, which is replaced if anything but the values of its `pm.Data` has changed.

    An array can change in place, even one that only a `logp` function reads, so the log joint is built again
    and hashed. `is_unchanged` skips that, for a caller that has changed only `pm.Data` since its last call.
    """
    cache = _model_caches.get(model)
    if is_unchanged and cache is not None:
        return cache
    log_joint, structure = build_log_joint(model), _get_structure(model)
    graph_digest = hash_graph([log_joint, *structure.variables])
    digest = hash_value([list(model.named_vars), model.check_bounds, graph_digest])
    if cache is None or (cache.structure, cache.digest) != (structure, digest):
        logger.debug("Starting an empty cache: the model %s", "is new" if cache is None else "has changed")
        cache = _model_caches[model] = ModelCache(structure, log_joint, digest)
    return cache


def _get_structure(model: Any) -> ModelStructure:
    return ModelStructure(
        [*model.named_vars.values(), *model.rvs_to_values.values()],
        list(model.rvs_to_transforms.values()),
        [
            value if isinstance(value, str | None | Variable) else np.asarray(value).tobytes()
            for value in model.rvs_to_initial_values.values()
        ],
    )
