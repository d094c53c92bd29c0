import os
import shutil
import subprocess
from pathlib import Path

import pytest

from attn_dispatch.plugin import BackendUnavailable
from attn_dispatch_sm90 import library

CSRC = Path(__file__).parents[2] / "csrc"


@pytest.fixture(scope="session")
def compile_for_host():
    """Compiles C++ that may include the kernels' host-safe headers into a shared library."""
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")

    def compile_(source, target):
        command = [compiler, "-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
        command += [f"-I{CSRC}", "-x", "c++", "-", "-o", target]
        subprocess.run(command, input=source, text=True, check=True)
        return target

    return compile_


@pytest.fixture(scope="session")
def built_library():
    try:
        return library.installed()
    except BackendUnavailable as error:
        if os.environ.get("ATTN_DISPATCH_SM90", "").lower() == "on":
            raise
        pytest.skip(error.reason)
