"""The root attributes of a result, and a backup for libraries such as pymc-marketing that replace them."""

import json
from typing import Any

import xarray as xr

from vbrefine.storage.plain_json import convert_to_json

BACKUP_ATTRIBUTE = "root_attrs"  # of the group `stages`


def back_up_root_attrs(tree: xr.DataTree) -> None:
    tree.children["stages"].attrs[BACKUP_ATTRIBUTE] = json.dumps(convert_to_json(tree.attrs, float))


def read_root_attrs(tree: xr.DataTree) -> dict[Any, Any]:
    """Return `tree.attrs`, merged with the backup if they were replaced. Use it for any tree from a user."""
    if "format_version" in tree.attrs or "stages" not in tree.children:
        return tree.attrs
    return tree.attrs | json.loads(tree.children["stages"].attrs.get(BACKUP_ATTRIBUTE, "{}"))
