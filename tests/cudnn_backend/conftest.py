import contextlib
import dataclasses
import importlib.metadata

import pytest
import torch
from cudnn_stand_in import Library

from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch._select import registry, software
from attn_dispatch.testing import pretend_device
from attn_dispatch_cudnn import library, slots


def _forget():
    registry.missing_software.cache_clear()
    registry.load_failures.clear()
    software.installed_version.cache_clear()
    registry.changed()


@pytest.fixture
def installed(monkeypatch):
    """The library's packages and their versions, for a test to change. None is absent."""
    versions = {"nvidia-cudnn-frontend": "1.35.1", "nvidia-cutlass-dsl": "4.9.0"}
    real = importlib.metadata.version

    def version(name):
        if name in versions and versions[name] is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions.get(name) or real(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    _forget()
    yield versions
    _forget()


@pytest.fixture
def card(installed, monkeypatch):
    """`card("sm_90")` makes CPU tensors count as on one, and returns its stand-in library."""
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter, which is off where there is a GPU")
    monkeypatch.setattr(slots, "ALIGNMENT", 64)  # That of the CPU's allocator.
    with contextlib.ExitStack() as stack:

        def pretend(architecture):
            stand_in = Library(architecture)
            monkeypatch.setattr(library, "api", lambda: stand_in)
            device = dataclasses.replace(KNOWN_DEVICES["h200"], architecture=architecture)
            stack.enter_context(pretend_device(device))
            return stand_in

        yield pretend
