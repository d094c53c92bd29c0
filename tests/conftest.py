import dataclasses
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.pop("ATTN_DISPATCH_TUNING", None)  # The tests expect the default choices.


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def fresh_warnings():
    """Forget which causes were warned of, and the choices that were made in silence."""
    from attn_dispatch._select import notices, registry

    notices._warned.clear()
    notices._logged.clear()
    registry.changed()
    yield
    registry.changed()


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Drops two costs that change no result: unused overflow checks, and repeated patching."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    call = interpreter.InterpretedFunction.__call__

    def direct(function, *args, **kwargs):
        if function.fn.__module__.startswith("triton"):
            return call(function, *args, **kwargs)
        return function.rewrite()(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", direct)
