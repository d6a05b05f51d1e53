"""Saves and loads trees, as netCDF files that are replaced atomically and end with a checksum."""

import io
import os
import sys
import tempfile
import threading
import zlib
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import xarray as xr

from vbrefine.storage import netcdf
from vbrefine.storage.format import FORMAT_VERSION
from vbrefine.storage.root_attrs import read_root_attrs
from vbrefine.terminal import escape_controls

type StrPath = str | os.PathLike[str]

# HDF5 ignores what follows its data, and checks none of it, so the file ends with this mark and a CRC-32.
CHECKSUM_MARK = b"\nvbrefine-crc32:"


def save(tree: xr.DataTree, path: StrPath) -> None:
    """Write `tree` to `path`. If that fails, whatever was there before is untouched."""
    if not isinstance(tree, xr.DataTree):
        raise TypeError(f"save takes the tree first and then the path, not a {type(tree).__name__} first.")
    require_writable(path)
    groups = {
        node.relative_to(tree): netcdf.encode_dataset(node.to_dataset(inherit=False)) for node in tree.subtree
    }
    # HDF5 does not survive a full disk, so it writes to memory.
    with _use_local_locks():
        content = xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf")
    write_atomically(path, content, _build_trailer(content))


def _use_local_locks() -> AbstractContextManager[Any]:
    """Hide any Dask client, or xarray would ask its scheduler to lock the in-memory buffer, and fail."""
    if "distributed" not in sys.modules:
        return nullcontext()
    return sys.modules["dask"].config.set(scheduler="synchronous")


def write_atomically(path: StrPath, *chunks: bytes | memoryview) -> None:
    """Write `chunks` to a temporary file, then rename it to `path`, keeping any existing permissions."""
    require_regular_file(path)
    path = Path(path).expanduser().resolve()
    temporary_path = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def load(path: StrPath) -> xr.DataTree:
    """Read a saved tree into memory, leaving the file closed.

    Raises:
        ValueError: The file is damaged, is not a vbrefine result, or has a newer format.
    """
    content = Path(path).expanduser().read_bytes()
    try:
        _verify_checksum(content)
        with xr.open_datatree(io.BytesIO(content), engine="h5netcdf", decode_timedelta=True) as stored:
            version = read_root_attrs(stored).get("format_version")
            is_readable = version is not None and version <= FORMAT_VERSION
            nodes = stored.subtree if is_readable else ()
            groups = {
                node.path: netcdf.decode_dataset(node.to_dataset(inherit=False).load()) for node in nodes
            }
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"{escape_controls(path)} is damaged, or is not a netCDF file: {error}") from error
    if version is None:
        raise ValueError(
            f"{escape_controls(path)} is not a vbrefine result. ArviZ's from_netcdf may read it."
        )
    if not is_readable:
        raise ValueError(
            f"{escape_controls(path)} has format_version {version}, newer than {FORMAT_VERSION}. "
            "Upgrade vbrefine."
        )
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = read_root_attrs(tree)
    return tree


def _build_trailer(content: bytes | memoryview) -> bytes:
    return CHECKSUM_MARK + b"%08x" % zlib.crc32(content)


def _verify_checksum(content: bytes) -> None:
    """Raise ValueError on a mismatch. A file that another library wrote has no trailer, and passes."""
    trailer_size = len(_build_trailer(b""))
    body, trailer = memoryview(content)[:-trailer_size], content[-trailer_size:]
    if trailer.startswith(CHECKSUM_MARK) and trailer != _build_trailer(body):
        raise ValueError("its checksum does not match")


def require_regular_file(path: StrPath) -> None:
    """Raise if `path` exists as anything else: renaming a file over a device or a pipe would destroy it."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(
            f"Cannot write to {escape_controls(path)}: it is a directory. Give a file name."
        )
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write to {escape_controls(path)}: it is a device, a socket or a pipe.")


def require_writable(path: StrPath) -> None:
    """Raise OSError unless `write_atomically` could write to `path`."""
    require_regular_file(path)
    path = Path(path).expanduser().resolve()
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise type(error)(f"Cannot write to {escape_controls(path)}: {error.strerror}.") from error
