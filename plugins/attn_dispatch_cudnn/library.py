"""Finds and loads the library. Importing it takes seconds, so that waits until it is chosen."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from attn_dispatch.plugin import BackendUnavailable

FRONTEND, VERSIONS = "nvidia-cudnn-frontend", ">=1.35,<2"
REQUIRES = {FRONTEND: VERSIONS, "nvidia-cutlass-dsl": ">=4.8", "triton": ">=3.6"}
INSTALL = "pip install 'attn-dispatch[cudnn]'"


@functools.cache
def api() -> Any:
    try:
        module = importlib.import_module("cudnn.block_sparse_attention.api")
        importlib.import_module("cutlass.cute")  # The library leaves this to its first call.
    except Exception as error:
        raise BackendUnavailable(
            f"{FRONTEND} does not load: {type(error).__name__}: {error}",
            INSTALL,
        ) from error
    return module


def load() -> None:
    api()


def _check_triton() -> None:
    """Its kernels build the lists, and it builds a Python extension to launch them."""
    if importlib.util.find_spec("triton") is None:
        raise BackendUnavailable("Triton is not installed", "install a GPU build of torch")
    if "CC" in os.environ:
        builds = bool(shutil.which(os.environ["CC"]))
    else:
        header = Path(sysconfig.get_path("include")) / "Python.h"
        builds = any(map(shutil.which, ("gcc", "clang"))) and header.exists()
    if not builds:
        fix = "install them, as with `apt install gcc python3-dev`, or set CC to a C compiler"
        raise BackendUnavailable("it uses Triton, which needs a C compiler and Python.h", fix)


def probe() -> None:
    try:
        version = importlib.metadata.version(FRONTEND)
    except importlib.metadata.PackageNotFoundError:
        raise BackendUnavailable(f"{FRONTEND} is not installed", INSTALL) from None
    if not SpecifierSet(VERSIONS).contains(version, prereleases=True):
        raise BackendUnavailable(f"{FRONTEND} is {version}; it needs {VERSIONS}", INSTALL)
    _check_triton()
