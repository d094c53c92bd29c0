"""Temporary changes to the machine as the package sees it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.device import Device
from attn_dispatch._runtime import plan
from attn_dispatch._select import registry

_ALLOCATORS = [
    *((torch, name) for name in ("empty", "empty_like", "empty_strided")),
    *((Tensor, name) for name in ("new_empty", "new_empty_strided")),
    (plan, "empty_on_current_gpu"),
]


@contextlib.contextmanager
def plugged_in(plugin: object, name: str = "temporary") -> Iterator[None]:
    """Register a module or object with hook implementations for the length of the block."""
    registry.register(plugin, name)
    try:
        yield
    finally:
        registry.unregister(name)


@contextlib.contextmanager
def pretend_device(device: Device) -> Iterator[None]:
    """Within the block, selection takes CPU tensors to be on `device`."""
    registry.changed()
    try:
        with mock.patch.dict(registry.pretended, {torch.device("cpu"): device}):
            yield
    finally:
        registry.changed()


@contextlib.contextmanager
def forced_kernel(backend: str, name: str) -> Iterator[None]:
    """Within the block, in every thread, the backend's kernels of this `name` have no rival.

    Their limits and permissions still bind: a call that they decline raises `NoBackendError`.
    """
    backends = registry.backends()
    own = backends[checks.one_of("backend", backend, tuple(backends))].kernels_by_id
    checks.one_of("name", name, sorted({kernel.name for kernel in own.values()}))
    forced = {identity for identity, kernel in own.items() if kernel.name == name}
    served = {(identity.op, identity.direction) for identity in forced}
    rivals = [
        identity
        for record in backends.values()
        for identity in record.kernels_by_id
        if (identity.op, identity.direction) in served and identity not in forced
    ]
    with registry.withholding(rivals):
        yield


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """Make uninitialised float tensors NaN, so that an element never written shows."""

    def poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def allocate_nan(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point() and not tensor.is_meta:
                tensor.detach().fill_(math.nan)
            return tensor

        return allocate_nan

    with contextlib.ExitStack() as stack:
        for owner, name in _ALLOCATORS:
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield
