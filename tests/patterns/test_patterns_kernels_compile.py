"""The kernels that choose blocks compile for GPUs, which the interpreter does not show."""

import pytest
from helpers import python

SCRIPT = """
import os
os.environ.pop("TRITON_INTERPRET", None)
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from attn_dispatch.compat._gather_triton import _gather_kernel
from attn_dispatch.patterns._triton_steps import _keep_best_kernel, _means_kernel

TYPES = {"x": "*bf16", "out": "*bf16", "order": "*i64", "sizes": "*i64", "means": "*fp32"}
TYPES |= {"products": "*fp32", "mask": "*u1", "scale": "fp32", "goal": "fp32"}
SUMS = {"HEAD_SIZE": 72, "SKIPS_NAN": True, "TOKENS": 4, "COLUMNS": 32}
for target in (GPUTarget("cuda", 80, 32), GPUTarget("hip", "gfx942", 64)):
    for kernel, fixed in (
        (_gather_kernel, SUMS | {"HEADS": 3, "BLOCK": 64}),
        (_means_kernel, SUMS),
        (_keep_best_kernel, {"BY_WEIGHT": True, "WIDTH": 64}),
    ):
        types = {n: "constexpr" if n in fixed else TYPES.get(n, "i32") for n in kernel.arg_names}
        triton.compile(ASTSource(kernel, types, fixed), target=target, options={"num_warps": 1})
"""


def test_the_kernels_compile_for_nvidia_and_amd():
    pytest.importorskip("triton")
    done = python("-c", SCRIPT)
    assert done.returncode == 0, done.stderr
