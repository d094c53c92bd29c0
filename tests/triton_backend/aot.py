"""Compiles what a call would launch on a GPU that this machine need not have.

    kernels = aot.compile_call("sm_90", "floyd", q, k_ij, v_ij, k_jk, v_jk, mask=keep)
    aot.assert_fit("sm_90", kernels)

The call goes through `attn_dispatch.call` and Triton's own specialisation, in a worker process
without the interpreter. Nothing runs.
"""

import contextlib
import dataclasses
import functools
import io
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES


def _nvidia(name, architecture, shared_kib):
    return dataclasses.replace(
        KNOWN_DEVICES["a100"], name=name, architecture=architecture, shared_memory=shared_kib << 10
    )


DEVICES = {
    "sm_80": KNOWN_DEVICES["a100"],
    "sm_86": _nvidia("NVIDIA A10", "sm_86", 99),
    "sm_89": _nvidia("NVIDIA L40", "sm_89", 99),
    "sm_90": KNOWN_DEVICES["h100"],
    "sm_100": KNOWN_DEVICES["b200"],
    "sm_120": KNOWN_DEVICES["rtx5090"],
    "gfx942": KNOWN_DEVICES["mi300x"],
}
TENSOR_MEMORY_COLUMNS = 512


class Compiled(NamedTuple):
    name: str
    shared: int
    """Bytes of shared memory for one block."""
    tensor_memory: int
    """Columns, on the cards that have it."""
    registers: int
    """For one thread."""
    spills: int
    """Bytes of stack for one thread."""
    assembly: str
    """PTX or AMDGCN."""
    hash: str
    """Equal for launches that share one compilation."""

    def __repr__(self):
        figures = ("shared", "tensor_memory", "registers", "spills")
        return f"{self.name}({', '.join(f'{name}={getattr(self, name)}' for name in figures)})"


def assert_fit(architecture, kernels):
    """Triton compiles a kernel that is too large for its card, and refuses only to launch it."""
    for kernel in kernels:
        assert kernel.shared <= DEVICES[architecture].shared_memory, kernel
        assert kernel.tensor_memory <= TENSOR_MEMORY_COLUMNS, kernel


def compile_call(architecture, op, *tensors, **options):
    """The distinct kernels that `ad.call` launches, with its backward if a tensor requires grad.

    Give CPU tensors, or meta tensors where the values do not matter.
    """
    saved = io.BytesIO()
    torch.save((tensors, options), saved)  # keeps strides and offsets
    return _worker().submit(_compile_saved, architecture, op, saved.getvalue()).result()


@functools.cache
def _worker():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # Triton reads the variable on import, and the process starts with the first task.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        pool.submit(int).result()
    return pool


def _on_cpu(value):
    if not (isinstance(value, torch.Tensor) and value.is_meta):
        return value
    storage = torch.empty(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype)
    view = storage.as_strided(value.shape, value.stride(), value.storage_offset())
    return view.requires_grad_(value.requires_grad)


def _compile_saved(architecture, op, saved):
    from attn_dispatch.testing import pretend_device

    tensors, options = torch.load(io.BytesIO(saved))
    options = {"backend": "triton"} | {name: _on_cpu(value) for name, value in options.items()}
    with compiling_for(architecture) as kernels, pretend_device(DEVICES[architecture]):
        returned = ad.call(op, *map(_on_cpu, tensors), **options)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        if outputs := [output for output in outputs if output.requires_grad]:
            torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    return [describe(kernel) for kernel in kernels.values()]


@contextlib.contextmanager
def compiling_for(architecture):
    """Makes every launch compile and not run. Yields Triton's compiled kernels by hash."""
    import triton
    from triton.backends.compiler import GPUTarget

    if architecture.startswith("sm_"):
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    else:
        target = GPUTarget("hip", architecture, 64)
    driver = mock.Mock(
        get_current_target=lambda: target,
        get_current_device=lambda: architecture,  # Triton keeps one cache for each device
        get_current_stream=lambda device: 0,
    )
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield kernels


def describe(kernel):
    from triton import knobs

    if "cubin" in kernel.asm:
        assembly = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(kernel.asm["cubin"])
            binary.flush()
            command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
            usage = subprocess.check_output(command, text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        assembly = usage = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
    registers, spills = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    memory = kernel.metadata.shared, getattr(kernel.metadata, "tmem_size", None) or 0
    return Compiled(kernel.name, *memory, registers, spills, assembly, kernel.hash)
