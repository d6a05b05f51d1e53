"""The directory in which `refine_many` stores its results, and the file name of each data set."""

import hashlib
import re
from pathlib import Path

from vbrefine.storage.files import StrPath, require_writable
from vbrefine.terminal import escape_controls

DIGEST_HEX_DIGITS = 16  # 64 bits, which make a collision between two names negligible
MAX_FILE_STEM_LENGTH = 80  # characters: with a digest and a suffix, well within the usual limit of 255


def create_store_directory(store: StrPath) -> Path:
    directory = Path(store).expanduser().resolve()
    if directory.is_file():
        raise NotADirectoryError(
            f"store must be a directory for the results, but {escape_controls(directory)} is a file."
        )
    directory.mkdir(parents=True, exist_ok=True)
    require_writable(directory / "any.nc")
    return directory


def build_file_name(name: str) -> str:
    """Return a file name with no path separator, unique to `name` even where file names ignore case."""
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_FILE_STEM_LENGTH]
    return f"{name}.nc" if name and stem.lower() == name else f"{stem or '_'}.{compute_digest(name)}.nc"


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:DIGEST_HEX_DIGITS]
