"""Whether this machine has what Triton needs to launch a kernel. Nothing here imports Triton."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

from attn_dispatch.plugin import BackendUnavailable
from attn_dispatch_triton.limits import TRITON_VERSIONS, interpreting
from attn_dispatch_triton.triton_private import has_custom_builder

_INSTALL = (
    f"install a GPU build of torch, which brings Triton, or: pip install 'triton{TRITON_VERSIONS}'"
)
_COMPILER = "install gcc or clang, as with `apt install gcc`, or set CC to a C compiler"
_HEADERS = "install Python's headers, as with `apt install python3-dev`"


def probe() -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendUnavailable("Triton is not installed", _INSTALL)
    # Triton talks to the GPU's driver through a Python extension that it builds on first use.
    if not interpreting() and not has_custom_builder():
        _check_compiler()


def _check_compiler() -> None:
    if (named := os.environ.get("CC")) is not None:
        if shutil.which(named) is None:
            reason = f"Triton needs a C compiler, and CC={named!r} names no program"
            raise BackendUnavailable(reason, _COMPILER)
    elif not any(map(shutil.which, ("gcc", "clang"))):
        raise BackendUnavailable("Triton needs a C compiler, and finds none", _COMPILER)
    # A compiler that was named may bring headers of its own.
    elif not any((Path(folder) / "Python.h").exists() for folder in _header_folders()):
        raise BackendUnavailable("Triton needs Python.h, and finds none", _HEADERS)


def _header_folders() -> list[str]:
    added = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    return [sysconfig.get_path("include"), *filter(None, added.split(os.pathsep))]
