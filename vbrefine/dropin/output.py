"""The arguments of `pm.sample` that only select and label the variables of the result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import xarray as xr

from vbrefine.errors import ModelError
from vbrefine.results.datasets import SAMPLE_DIMS, DatasetLabeller, escape_name, unescape_name
from vbrefine.results.schema import DATA_GROUPS, DENSITY_GROUPS
from vbrefine.target.base import Labels, Target
from vbrefine.target.capabilities import get_data, get_unconstrained_names
from vbrefine.validation import format_unknown_name


@dataclass(frozen=True)
class OutputOptions:
    """Changes to the top-level groups. The stages keep every free variable, with the model's labels.

    Attributes:
        names_by_group: The variables to keep, for each group that is restricted.
        labels: Dims and coords that replace the model's.
    """

    names_by_group: Mapping[str, Collection[str]]
    labels: Labels

    @classmethod
    def read(cls, target: Target, var_names: Sequence[str] | None, idata_options: Mapping[str, Any]) -> Self:
        """Validate the arguments against `target`, so that a misspelt name fails before any sampling."""
        names_by_group = {}
        known_names: dict[str, Collection[str]] = {
            "log_likelihood": get_data(target).get("observed_data", {}),
            "log_prior": target.layout.slices,
        }
        for group in DENSITY_GROUPS:
            if isinstance(requested := idata_options[group], Collection) and len(requested):
                names_by_group[group] = _list_names(requested)
                for name in names_by_group[group]:
                    if name not in known_names[group]:
                        raise ModelError(
                            format_unknown_name(f"variable in {group}:", name, known_names[group])
                        )
        if var_names is not None:
            names = _list_names(var_names)
            transformed_names = [
                key for key, name in get_unconstrained_names(target).items() if name in names
            ]
            names_by_group["posterior"] = [*names, *transformed_names]
        return cls(names_by_group, Labels(idata_options["dims"] or {}, idata_options["coords"] or {}))

    def apply_to(self, tree: xr.DataTree) -> None:
        """Select and relabel the variables of `tree`, in place."""
        for group_name in tree.children.keys() & {"posterior", *DENSITY_GROUPS, *DATA_GROUPS}:
            group = tree.children[group_name]
            if group_name in self.names_by_group:
                kept_names = set(map(escape_name, self.names_by_group[group_name]))
                dataset = group.to_dataset(inherit=False)
                group.dataset = dataset[[name for name in dataset.data_vars if name in kept_names]]
            if self.labels.dims or self.labels.coords:
                group.dataset = self._relabel_dataset(group.to_dataset(inherit=False))

    def _relabel_dataset(self, dataset: xr.Dataset) -> xr.Dataset:
        leading_dims = [dim for dim in SAMPLE_DIMS if dim in dataset.dims]
        arrays, dims = {}, {}
        for key, variable in dataset.data_vars.items():
            name = unescape_name(str(key))
            arrays[name] = variable.values
            model_dims = [unescape_name(str(dim)) for dim in variable.dims[len(leading_dims) :]]
            requested_dims = self.labels.dims.get(name)
            dims[name] = model_dims if requested_dims is None else _list_names(requested_dims)
        coords = {unescape_name(str(dim)): list(index) for dim, index in dataset.indexes.items()}
        labeller = DatasetLabeller(Labels(dims, {**coords, **self.labels.coords}))
        return labeller.build_group(arrays, leading_dims, dataset.attrs).to_dataset()


def _list_names(names: Collection[Any]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
