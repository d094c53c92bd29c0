"""Finds and loads the compiled library."""

import ctypes
import functools
import sys
from collections.abc import Iterable
from pathlib import Path

from attn_dispatch.plugin import BackendUnavailable
from attn_dispatch_sm90 import abi

FILE_NAME = "libattn_dispatch_sm90.so"
REBUILD = (
    "Install the CUDA toolkit (12.5 or newer, and no newer than the driver), then reinstall "
    "attn-dispatch from source with ATTN_DISPATCH_SM90=on."
)


def load(folders: Iterable[Path]) -> ctypes.CDLL:
    """The library from the first of `folders` that has it."""
    folders = list(folders)
    path = _find(folders, FILE_NAME)
    if path is None:
        note = _find(folders, "not_built.txt")
        cause = f": {note.read_text().strip()}" if note else ""
        raise BackendUnavailable(f"its CUDA library was not built{cause}", REBUILD)
    try:
        library = ctypes.CDLL(str(path))
        version = library.attn_sm90_abi_version()
    except (OSError, AttributeError) as error:
        raise BackendUnavailable(f"{path} does not load: {error}", REBUILD) from error
    if version != abi.VERSION:
        reason = f"{path} has interface version {version}, and its Python side {abi.VERSION}"
        raise BackendUnavailable(reason, REBUILD)
    call = ctypes.POINTER(abi.AttnCall)
    for size in (library.attn_sm90_workspace_bytes, library.attn_sm90_workspace_bytes_8bit):
        size.argtypes, size.restype = [call], ctypes.c_int64
    for run in (library.attn_sm90_run, library.attn_sm90_run_8bit):
        run.argtypes, run.restype = [call], ctypes.c_char_p
    library.attn_sm90_probe.restype = ctypes.c_char_p
    library.attn_sm90_run_floyd.argtypes = [ctypes.POINTER(abi.AttnFloydCall)]
    library.attn_sm90_run_floyd.restype = ctypes.c_char_p
    return library


def _find(folders: Iterable[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


@functools.cache
def installed() -> ctypes.CDLL:
    # An editable install splits the package: Python files here, built files in site-packages.
    return load(map(Path, sys.modules["attn_dispatch_sm90"].__path__))


def probe() -> None:
    if error := installed().attn_sm90_probe():
        raise BackendUnavailable(f"its CUDA library cannot run: {error.decode()}", REBUILD)
