"""The target of a model that must be the one that a result was computed from."""

import xarray as xr

from vbrefine.errors import ModelError
from vbrefine.results.fingerprint import is_same_posterior, require_same_layout
from vbrefine.results.stages import get_ordered_stages
from vbrefine.storage.root_attrs import BACKUP_ATTRIBUTE
from vbrefine.target.adapters import create_target
from vbrefine.target.base import Target


def create_matching_target(tree: xr.DataTree, model: object) -> Target:
    """Return the target of `model`. Raises ModelError if `tree` was not computed from that model."""
    get_ordered_stages(tree)  # raises ValueError unless `tree` is a result
    target = create_target(model)
    try:
        require_same_layout(tree, target, "The result")
        if not is_same_posterior(tree, target):
            raise ModelError(
                "The result is for other data or other priors than model. "
                "Pass the model as it was when refined."
            )
    except ModelError as error:
        if BACKUP_ATTRIBUTE in tree.children["stages"].attrs:
            error.add_note(
                "Under patch_pymc a library may sample a modified copy of its model, as pymc-marketing does. "
                "Use the result of vbrefine.refine(model) instead."
            )
        raise
    return target
