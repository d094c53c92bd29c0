"""The build where the library is not, or cannot be, compiled."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake")

pytestmark = pytest.mark.skipif(not CMAKE, reason="needs cmake")


def configure(folder, setting, nvcc):
    missing = str(folder / "missing")
    env = {**os.environ, "ATTN_DISPATCH_SM90": setting, "CC": missing, "CXX": missing}
    env["CUDACXX"] = str(nvcc or missing)
    command = [CMAKE, "-S", ROOT, "-B", folder / "build", f"-DCMAKE_INSTALL_PREFIX={folder}"]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def fake_nvcc(folder, version):
    nvcc = folder / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}'\n")
    nvcc.chmod(0o755)
    return nvcc


@pytest.mark.parametrize(
    ("setting", "version", "note"),
    [
        ("", None, "no nvcc was found"),
        ("auto", "11.8", "nvcc was 11.8, older than"),
        ("OFF", "13.0", "ATTN_DISPATCH_SM90 was off"),
    ],
)
def test_installs_without_any_compiler_and_says_why(tmp_path, setting, version, note):
    result = configure(tmp_path, setting, version and fake_nvcc(tmp_path, version))
    assert result.returncode == 0, result.stderr
    subprocess.run([CMAKE, "--install", tmp_path / "build"], check=True)
    assert note in (tmp_path / "attn_dispatch_sm90/not_built.txt").read_text()


@pytest.mark.parametrize(
    ("setting", "message"), [("on", "no nvcc was found"), ("yes", "expected auto, on or off")]
)
def test_a_demand_that_cannot_be_met_fails(tmp_path, setting, message):
    result = configure(tmp_path, setting, None)
    assert result.returncode != 0
    assert message in " ".join(result.stderr.split())


def test_an_nvcc_that_cannot_compile_fails_the_install(tmp_path):
    result = configure(tmp_path, "auto", fake_nvcc(tmp_path, "13.0"))
    assert result.returncode != 0
    assert "CUDA" in result.stderr
