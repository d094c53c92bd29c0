"""Runs every GPU kernel on edge cases and wild indices, for compute-sanitizer to watch:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=tests compute-sanitizer python tests/gpu/sanitize.py

With `allow_8bit` after the file's name it runs only the kernels that need that permission.
"""

import sys

import torch
from gpu_calls import CASES, KERNELS, gpu_call, out_of_range, step
from helpers import sample

import attn_dispatch as ad
from attn_dispatch.testing import cells, forced_kernel
from attn_dispatch.testing.cases import cases_of


def run_exact_kernels():
    count = 0
    for op, backend in KERNELS:
        cases = [c for c in cases_of(ad._select.registry.op_spec(op)) if torch.float16 in c.dtypes]
        calls = [gpu_call(op, backend, c.name) for c in cases if not (c.large or c.forward_only)]
        if op in ("block_sparse", "sliding_tile", "split_k"):
            calls.append(out_of_range(op, gpu_call(op, backend))[0])
        for call in calls:
            if ad.explain(op, **call).backend:
                step(op, call)
                count += 1
        torch.cuda.synchronize()
        print(f"{op} on {backend}: done, {count} calls so far", flush=True)


def run_eight_bit_kernels():
    for op in ("block_sparse", "sliding_tile"):
        cases = [c for c in cases_of(ad._select.registry.op_spec(op)) if not c.large]
        calls = [sample(op, c.name, c.dtypes[0], device="cuda") for c in cases]
        narrow = sample(op, CASES[op], torch.float16, device="cuda")
        wide = narrow | {name: narrow[name].repeat(1, 1, 1, 2) for name in "qkv"}
        calls += [out_of_range(op, call)[0] for call in (narrow, wide)]
        with forced_kernel("sm90", "8-bit"), torch.no_grad():
            calls = [call | {"allow_8bit": True} for call in calls]
            taken = [call for call in calls if ad.explain(op, **call).backend]
            for call in taken:
                ad.call(op, **call)
        torch.cuda.synchronize()
        print(f"{op} in 8 bits: done, {len(taken)} calls", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["allow_8bit"]):
        sys.exit(__doc__)
    if not sys.argv[1:]:
        run_exact_kernels()
    if cells(backend="sm90", permission="allow_8bit", quick=True):
        run_eight_bit_kernels()
    elif sys.argv[1:]:
        sys.exit("no kernel needs allow_8bit")
