"""Runs every GPU kernel on edge cases and wild indices, for compute-sanitizer to watch:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=tests compute-sanitizer python tests/gpu/sanitize.py
"""

import torch
from gpu_calls import KERNELS, gpu_call, out_of_range, step

import attn_dispatch as ad
from attn_dispatch.testing.cases import cases_of

if __name__ == "__main__":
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
