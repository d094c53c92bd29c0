"""The Makefile, run with stand-ins for Python and pip, and what an install brings or leaves."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# Like pip, it complains of the requirements that CUTLASS's wheel was installed without.
STAND_IN = """#!/bin/sh
case "$*" in
"-m venv"*) mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/attn-dispatch";;
"-m pip"*"--no-warn-conflicts"*) echo pip ran;;
"-m pip"*) echo "ERROR: nvidia-cutlass requires cuda-python";;
*version_info*) exit {too_old};;
-c*) echo {name};;
demo) echo demo ran;;
esac
"""


@pytest.fixture
def make(tmp_path):
    if not shutil.which("make"):
        pytest.skip("needs make")
    for name, too_old in (("one", 0), ("other", 0), ("old", 1)):
        (tmp_path / name).write_text(STAND_IN.format(name=name, too_old=too_old))
        (tmp_path / name).chmod(0o755)

    def make(python=None):
        words = [f"VENV={tmp_path}/venv", *([f"PYTHON={tmp_path / python}"] if python else [])]
        env = {"PATH": os.environ["PATH"]}
        done = subprocess.run(["make", "demo", *words], cwd=ROOT, env=env, capture_output=True)
        return done.returncode, (done.stdout + done.stderr).decode()

    return make


def test_a_first_demo_says_what_it_does_and_a_second_installs_nothing(make):
    code, text = make("one")
    assert (code, "ERROR" in text, "take minutes" in text) == (0, False, True)
    for python in ("one", None):
        code, text = make(python)
        assert (code, "pip ran" in text, "demo ran" in text) == (0, False, True)


def test_an_environment_of_another_python_is_not_used(make):
    make("one")
    code, text = make("other")
    assert (code, "has one, not other" in text, "demo ran" in text) == (2, True, False)


def test_an_old_python_leaves_no_environment(make):
    code, text = make("old")
    assert (code, "3.11 or newer" in text) == (2, True)
    assert make("one")[0] == 0


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs a clone")
@pytest.mark.parametrize("left", ["build/lib/attn_dispatch_sdpa.py", "sdpa.egg-info/PKG-INFO"])
def test_building_the_example_plugin_leaves_nothing_untracked(left):
    command = ["git", "-c", f"safe.directory={ROOT}", "check-ignore", f"examples/plugin/{left}"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0


def test_no_extra_brings_a_package_that_pins_torch():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    names = {Requirement(line).name for lines in extras.values() for line in lines}
    assert not names & {"torch-npu", "xformers", "torchvision", "fastvideo-kernel"}
