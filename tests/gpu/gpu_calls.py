"""Calls that every GPU backend of an op takes."""

import pytest
import torch
from helpers import OPS, leaves, sample

import attn_dispatch as ad

# Each has run-time masks or lengths, and NaN in its padding if it has any.
CASES = {
    "floyd": "padded_batch",
    "block_sparse": "variable_sizes",
    "sliding_tile": "text",
    "sliding_chunk_2d": "globals",
    "split_k": "paged",
}
KERNELS = [(op, "triton") for op in OPS]
KERNELS += [(op, "sm90") for op in ("floyd", "block_sparse", "sliding_tile")]
every_kernel = pytest.mark.parametrize(("op", "backend"), KERNELS)


def gpu_call(op, backend, case=None, dtype=torch.float16):
    """The arguments of a training call, or of an inference call for split_k."""
    call = sample(op, case or CASES[op], dtype, grad=op != "split_k", device="cuda")
    if backend == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return call | {"backend": backend}


def step(op, call, function=ad.call):
    """The output and the gradients, for a fixed upstream gradient."""
    out = function(op, **call)
    inputs = leaves(call)
    return out.detach(), *(torch.autograd.grad(out, inputs, out.detach()) if inputs else ())


def assert_same(got, wanted):
    """Equal but for the order of atomic sums."""
    torch.testing.assert_close(got, wanted, rtol=2e-3, atol=2e-3)


def out_of_range(op, call):
    """Wild lengths and page numbers, and the values that they are clamped to."""
    if op == "block_sparse":
        name, most, values = "kv_block_sizes", 64, [[-7, 65, 2**31 - 1, -(2**31), 3]] * 2
    elif op == "sliding_tile":
        name, most, values = "text_len", 70, [-(2**31), 2**31 - 1]
    else:
        name, most, values = "kv_lens", 160, [2**31 - 1, 161, -5]
    wild = {name: torch.tensor(values, dtype=torch.int32, device="cuda")}
    tame = {name: wild[name].clamp(0, most)}
    if op == "split_k":
        wild["kv_starts"] = torch.tensor([-(2**40), 17, 2**40], device="cuda")
        tame["kv_starts"] = wild["kv_starts"].clamp(0, most)
        tame["page_table"] = call["page_table"].clamp(0, len(call["k"]) - 1)
    filled = {n: call[n].detach().nan_to_num(1).requires_grad_(op != "split_k") for n in "kv"}
    return call | filled | wild, call | filled | tame
