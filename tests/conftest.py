import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def fresh_warnings():
    """Forget which causes were warned of, and the choices that were made in silence."""
    from attn_dispatch import _registry, _selector

    _selector._warned.clear()
    _registry.plans.clear()
    yield
    _registry.plans.clear()
