"""What Triton needs of the machine, and what the user is told without it."""

import os
import subprocess
import sys
import sysconfig

import pytest

from attn_dispatch.plugin import BackendUnavailable
from attn_dispatch_triton import probe

triton = pytest.importorskip("triton")


@pytest.fixture
def slim(monkeypatch, tmp_path):
    """A machine with no programs and no headers. Gives a function that installs a file."""
    for name in ("CC", "CPATH", "C_INCLUDE_PATH", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    return lambda name: (tmp_path / name).touch(0o755)


def assert_unavailable(reason, fix):
    with pytest.raises(BackendUnavailable, match=reason) as raised:
        probe()
    assert fix in raised.value.fix


def test_a_missing_triton_comes_with_a_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_unavailable("not installed", "pip install")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_it_takes_a_compiler_and_pythons_headers(slim, compiler):
    assert_unavailable("needs a C compiler", "install gcc")
    slim(compiler)
    assert_unavailable("needs Python.h", "python3-dev")
    slim("Python.h")
    probe()


def test_cc_replaces_the_search(slim, monkeypatch):
    slim("gcc")
    monkeypatch.setenv("CC", "my-cc")
    assert_unavailable("CC='my-cc' names no program", "set CC")
    slim("my-cc")
    probe()


@pytest.mark.parametrize("way", ["interpreter", "builder"])
def test_ways_that_need_no_compiler(slim, monkeypatch, way):
    assert_unavailable("needs a C compiler", "CC")
    if way == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    else:
        monkeypatch.setattr(triton.knobs.build, "impl", print)
    probe()


def test_without_a_compiler_a_gpu_call_warns_and_takes_the_reference(slim):
    program = (
        "import torch, attn_dispatch as ad\n"
        "from attn_dispatch._contract.device import KNOWN_DEVICES\n"
        "from attn_dispatch.testing import pretend_device\n"
        "ones = torch.ones(1, 1, 1, 16)\n"
        "with pretend_device(KNOWN_DEVICES['a100']):\n"
        "    assert torch.equal(ad.split_k(ones, ones, ones), ones)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "'triton' is not used: Triton needs a C compiler" in done.stderr


def test_registering_imports_no_triton():
    program = (
        "import sys, attn_dispatch_triton as plugin; plugin.attn_dispatch_backends();"
        "plugin.probe(); sys.exit('triton' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
