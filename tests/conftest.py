import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.pop("ATTN_DISPATCH_TUNING", None)  # The tests expect the default choices.
os.environ.setdefault("SYMPY_CACHE_SIZE", "100000")  # Tracing dynamic shapes overflows the default.
# Inductor's trials of vector instructions and its precompiled header outlast our few CPU kernels.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    # A full collection would otherwise walk torch, transformers and diffusers every few seconds.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or else Triton's bindings report leaks at exit


@pytest.fixture
def fresh_warnings():
    """Forget which causes were warned of, and the choices that were made in silence."""
    from attn_dispatch._select import notices, registry

    notices._warned.clear()
    notices._logged.clear()
    registry.changed()
    yield
    registry.changed()


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    wanted = os.environ.get("TRITON_INTERPRET") == "1" and not os.environ.get("STOCK_INTERPRETER")
    if wanted and importlib.util.find_spec("triton"):
        importlib.import_module("quick_interpreter").install()
