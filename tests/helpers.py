"""Small calls and made-up plugins for the core's tests."""

import contextlib
import dataclasses
import subprocess
import sys
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attn_dispatch_reference
from attn_dispatch._select import registry
from attn_dispatch.plugin import Backend, hookimpl
from attn_dispatch.testing import Maker, plugged_in
from attn_dispatch.testing.cases import cases_of

OPS = ("floyd", "block_sparse", "sliding_tile", "sliding_chunk_2d", "split_k")
REFERENCE = {
    (kernel.op, kernel.direction): kernel
    for kernel in attn_dispatch_reference.attn_dispatch_backends()[0].kernels
}


def sample(op, case="plain", dtype=torch.float32, grad=False, device="cpu"):
    """The arguments of one of the op's conformance cases."""
    spec = registry.op_spec(op)
    call = dict(next(c for c in cases_of(spec) if c.name == case).build(Maker(dtype, device)))
    for name in spec.names("value", "bias") if grad else ():
        if name in call:
            call[name] = call[name].detach().requires_grad_()
    return call


def leaves(call):
    return [value for value in call.values() if getattr(value, "requires_grad", False)]


def kernel(op="floyd", direction="forward", log=None, label="", **changes):
    """A reference kernel with other limits, which outranks the original and logs its runs."""
    original = REFERENCE[op, direction]

    def run(*call):
        if log is not None:
            log.append(label or direction)
        original.run(*call)

    return dataclasses.replace(original, **{"rank": 10, "run": run, **changes})


def by_address(op, direction="backward"):
    """A reference kernel that, like a GPU's, sees only what is in each tensor's memory."""

    def read(value):
        if isinstance(value, torch.Tensor):
            assert type(value) is torch.Tensor and value.data_ptr(), "a tensor has no memory"
            raw = torch.empty(0, dtype=value.dtype)
            return raw.set_(
                value.untyped_storage(), value.storage_offset(), value.shape, value.stride()
            )
        return value._make(map(read, value)) if hasattr(value, "_make") else value

    return lambda *call: REFERENCE[op, direction].run(*map(read, call))


def plugin_of(**hooks):
    """A plugin whose hook `attn_dispatch_NAME` returns the given value."""

    def returning(value):
        return hookimpl(lambda: value)

    return types.SimpleNamespace(**{f"attn_dispatch_{n}": returning(v) for n, v in hooks.items()})


@contextlib.contextmanager
def backend(name, *kernels, **fields):
    record = Backend(**{"name": name, "api_version": 1, "kernels": kernels, **fields})
    with plugged_in(plugin_of(backends=[record]), name):
        yield


class LargestTensor(TorchDispatchMode):
    """Notes the most elements and bytes that the memory of any result has."""

    elements = bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not result.is_meta:
            size = result.untyped_storage().nbytes()
            self.elements = max(self.elements, size // result.element_size())
            self.bytes = max(self.bytes, size)
        return result


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
