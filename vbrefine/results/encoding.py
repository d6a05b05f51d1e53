"""Amortised inference for new rows: one pass of a result's encoder network (Kingma and Welling 2014)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.families.amortized import Amortized
from vbrefine.results.datasets import escape_name
from vbrefine.results.stages import get_ordered_stages
from vbrefine.storage.objects import read_object
from vbrefine.target.layout import format_element_label
from vbrefine.transforms.encoder import Encoder
from vbrefine.validation import format_unknown_name


def encode(tree: xr.DataTree, data: Mapping[str, ArrayLike]) -> xr.Dataset:
    """Return the Gaussian approximation of the latents of new rows. The model is not needed.

    Args:
        tree: The result of `fit` or `refine` with `family="amortized"`, or that result saved and loaded.
        data: The new rows of each observed variable and each `pm.Data` that has rows, rows first.

    Returns:
        `<name>_mean` and `<name>_sd` for each latent, and the `covariance` of all the latents of a row.
        A transformed latent is given unconstrained, under PyMC's name for that form, such as `rate_log__`.
    """
    encoder = _read_encoder(tree)
    mean, scale_matrix, _ = encoder.network(encoder.features(_validate_rows(data, encoder.features.shapes)))
    variables: dict[str, Any] = {
        "covariance": (("row", "latent", "other_latent"), scale_matrix @ scale_matrix.mT)
    }
    labels: list[str] = []
    for name, shape in encoder.latent_shapes.items():
        dims = ("row", *(escape_name(f"{name}_dim_{axis + 1}") for axis in range(len(shape))))
        columns = slice(len(labels), len(labels) + math.prod(shape))
        for statistic, values in (("mean", mean), ("sd", np.linalg.norm(scale_matrix, axis=2))):
            variables[escape_name(f"{name}_{statistic}")] = dims, values[:, columns].reshape(-1, *shape)
        labels += [format_element_label(name, shape, index) for index in range(math.prod(shape))]
    return xr.Dataset(variables, {"latent": labels, "other_latent": labels})


def _read_encoder(tree: xr.DataTree) -> Encoder:
    for stage in reversed(get_ordered_stages(tree)):
        if stage.attrs.get("family") == Amortized.name:
            layer = read_object(stage.children["approximation"], ()).components[0].transport.layers[-1]
            if isinstance(layer, Encoder):
                return layer
    raise ModelError("This result has no finished amortised fit. Make one with family='amortized'.")


def _validate_rows(data: Mapping[str, ArrayLike], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Return `data` as float arrays, given the expected shape of one row of each."""
    if not isinstance(data, Mapping):
        raise TypeError(
            f"data is a dict of the new rows of {', '.join(shapes)}, not a {type(data).__name__}."
        )
    for name in data.keys() - shapes.keys():
        raise ModelError(format_unknown_name("data variable", name, shapes))
    arrays = {}
    for name, shape in shapes.items():
        if name not in data:
            raise ModelError(f"The network also reads {name}. Give its new rows too.")
        arrays[name] = values = np.ma.filled(np.ma.asarray(data[name], float), np.nan)
        if not (values.ndim and len(values)) or values.shape[1:] != shape:
            raise ModelError(
                f"{name} has the shape {values.shape}, but it needs one or more rows of shape {shape}."
            )
        if not np.isfinite(values).all():
            raise ModelError(f"{name} has missing or infinite values, which the network cannot read.")
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in arrays.items())
        raise ModelError(f"The data differ in their number of rows: {lengths}.")
    return arrays
