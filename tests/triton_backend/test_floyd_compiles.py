"""What floyd launches on each kind of GPU, compiled without one."""

import re

import aot
import pytest
import torch

pytest.importorskip("triton")


def model_call(size, head_size=64, dtype=torch.bfloat16, train=True):
    """Slices of one projection and a padding mask."""
    projection = torch.empty(1, size, size, 5, 2, head_size, dtype=dtype, device="meta")
    tensors = [part.requires_grad_(train) for part in projection.permute(3, 0, 4, 1, 2, 5)]
    return tensors, torch.ones(1, 1, size, 1, size, dtype=torch.bool)


@pytest.mark.parametrize(
    ("architecture", "size", "head_size", "dtype"),
    [
        ("sm_90", 70, 128, torch.float16),
        ("sm_90", 70, 128, torch.float32),
        ("sm_80", 70, 64, torch.bfloat16),
        ("sm_86", 70, 128, torch.bfloat16),
        ("sm_86", 20, 128, torch.float32),
        ("gfx942", 70, 64, torch.bfloat16),
        ("gfx942", 70, 128, torch.float16),
        ("gfx942", 20, 128, torch.float32),
    ],
    ids=str,
)
def test_the_hungriest_call_fits_in_shared_memory(architecture, size, head_size, dtype):
    tensors, _ = model_call(size, head_size, dtype)
    bias = torch.zeros(size, size, size)
    options = {"mask": bias == 0, "bias": bias, "softcap": 30.0, "dropout_p": 0.1}
    kernels = aot.compile_call(architecture, "floyd", *tensors, return_lse=True, **options)
    assert len(kernels) == 7
    limit = aot.DEVICES[architecture].shared_memory
    assert [kernel for kernel in kernels if kernel.shared > limit] == []


@pytest.mark.parametrize("head_size", [40, 64])
def test_hopper_gets_its_matrix_instructions_and_vector_loads(head_size):
    tensors, _ = model_call(100, head_size)
    for kernel in aot.compile_call("sm_90", "floyd", *tensors):
        assert "wgmma" in kernel.assembly, kernel
        assert not re.search(r"(ld|st)\.global\.b16", kernel.assembly), kernel


def test_graph_sizes_share_compilations():
    compilations = set()
    for size in (20, 32, 33, 48, 64, 65, 100, 128, 137, 160, 200):
        tensors, mask = model_call(size)
        compilations |= {k.hash for k in aot.compile_call("sm_90", "floyd", *tensors, mask=mask)}
    assert len(compilations) == 7 + 5  # seven kernels, of which five have a second tiling
