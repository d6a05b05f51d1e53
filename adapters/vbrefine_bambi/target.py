"""A Bambi model as a `Target`: its PyMC model, with variables as `bambi.Model.fit` reports them."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import bambi
import numpy as np
import xarray as xr

from vbrefine.arrays import Array, Rng
from vbrefine.errors import ModelError
from vbrefine.fitting.em import validate_point_variables
from vbrefine.results.datasets import DatasetLabeller
from vbrefine.target.base import Labels
from vbrefine_bambi.centring import find_centrings
from vbrefine_pymc.capabilities.predictive import stack_chains
from vbrefine_pymc.target import PyMCTarget

ROW_DIM = "__obs__"
GROUP_DIM_SUFFIX = "__factor_dim"


class BambiTarget(PyMCTarget):
    """Converts named values between the form that PyMC samples and the form that Bambi reports.

    The two differ in their intercepts (see `centring`) and in the order of axes. Flat points are the same
    in both, so every method that takes and returns only those is inherited. `model` is the PyMC model.
    """

    def __init__(self, model: Any, backend: str = "auto") -> None:
        if not model.built:
            model.build()
        super().__init__(model.backend.model, backend)
        self._centrings = find_centrings(model)

        # As in `fit`, the likelihood's parameters are omitted. `predict` computes them from all the terms.
        omitted = {parameter.alias or name for name, parameter in model.conditional_parameters.items()}
        sizes, dims = self.context.deterministic_sizes, self.context.labels.dims
        self._deterministic_sizes = {name: size for name, size in sizes.items() if name not in omitted}
        self._term_names = [name for name in self.deterministics if ROW_DIM not in dims.get(name, ())]

        # `predict` indexes group-specific terms by position, with the group axis last.
        dim_order = sorted(self.model.coords, key=lambda dim: dim.endswith(GROUP_DIM_SUFFIX))
        self._reported_dims = {
            name: sorted(dims[name], key=dim_order.index)
            for name in (*self.layout.slices, *self.deterministics)
            if name in dims
        }
        self._permutations = {
            name: [dims[name].index(dim) for dim in reported]
            for name, reported in self._reported_dims.items()
        }

    @property
    def labels(self) -> Labels:  # type: ignore[override]
        return Labels({**self.context.labels.dims, **self._reported_dims}, self.context.labels.coords)

    @property
    def deterministics(self) -> Mapping[str, int]:  # type: ignore[override]
        return self._deterministic_sizes

    def get_group_attrs(self) -> Mapping[str, str]:
        return {"modeling_interface": "bambi", "modeling_interface_version": bambi.__version__}

    def constrain(self, points: Array, deterministics: Sequence[str]) -> dict[str, Array]:
        names = list(dict.fromkeys([*self._term_names, *deterministics]))
        return self._convert_to_reported(super().constrain(points, names))

    def initial_point(self, initvals: Mapping[str, Any]) -> Array:
        reported = self.constrain(self.context.initial_point[None], ())
        reported |= {name: np.asarray(value)[None] for name, value in initvals.items()}
        sampled = self._convert_to_sampled(reported)
        return super().initial_point({name: sampled[name][0] for name in initvals})

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        return super().unconstrain(self._convert_to_sampled(values))

    def posterior_predictive(self, posterior: xr.Dataset, rng: Rng) -> dict[str, Array] | None:
        reported = {name: stack_chains(posterior, name) for name in self.layout.slices}
        one_chain = {name: draws[None] for name, draws in self._convert_to_sampled(reported).items()}
        group = DatasetLabeller(self.context.labels).build_group(one_chain)
        return super().posterior_predictive(group.to_dataset(), rng)

    def conjugate_model(self, point: Sequence[str], origins: Mapping[str, Array] | None = None) -> Any:
        if point:  # the updates would fix the sampled intercept, not the reported one
            validate_point_variables(self, point, self.context.initial_point)
        return super().conjugate_model(point, origins)

    def with_data(self, data: Mapping[str, Any]) -> NoReturn:
        raise ModelError(
            "A Bambi model's priors and design matrices are built from its data, so those cannot be "
            "replaced. Make one bambi.Model for each data set, and call refine on each."
        )

    def _convert_to_reported(self, sampled: dict[str, Array]) -> dict[str, Array]:
        values = sampled | {
            centring.intercept_name: sampled[centring.intercept_name] - centring.compute_offset(sampled)
            for centring in self._centrings
        }
        return {name: _permute_axes(draws, self._permutations.get(name)) for name, draws in values.items()}

    def _convert_to_sampled(self, reported: Mapping[str, Array]) -> dict[str, Array]:
        inverses = {name: np.argsort(axes).tolist() for name, axes in self._permutations.items()}
        values = {name: _permute_axes(draws, inverses.get(name)) for name, draws in reported.items()}
        return values | {
            centring.intercept_name: values[centring.intercept_name] + centring.compute_offset(values)
            for centring in self._centrings
        }


def _permute_axes(draws: Array, permutation: Sequence[int] | None) -> Array:
    """Permute the axes after the first, which indexes draws."""
    return draws.transpose(0, *(axis + 1 for axis in permutation)) if permutation else draws
