"""What floyd launches on each kind of GPU, compiled without one."""

import re

import aot
import pytest
import torch

pytest.importorskip("triton")


def model_call(size, head_size=64, dtype=torch.bfloat16):
    """Slices of one projection and a padding mask."""
    projection = torch.empty(1, size, size, 5, 2, head_size, dtype=dtype, device="meta")
    tensors = [part.requires_grad_() for part in projection.permute(3, 0, 4, 1, 2, 5)]
    return tensors, torch.ones(1, 1, size, 1, size, dtype=torch.bool)


@pytest.mark.parametrize(
    ("architecture", "head_size", "dtype", "biased"),
    [
        ("sm_90", 64, torch.bfloat16, False),
        ("sm_90", 128, torch.float16, True),
        ("sm_80", 64, torch.bfloat16, False),
        ("sm_80", 128, torch.float16, False),
        ("sm_90", 128, torch.float32, True),
        ("sm_80", 64, torch.float32, True),
        ("sm_86", 128, torch.bfloat16, True),
        ("sm_86", 128, torch.float32, True),
        ("sm_89", 128, torch.bfloat16, True),
        ("sm_100", 64, torch.bfloat16, False),
        ("sm_100", 64, torch.float32, True),
        ("sm_100", 128, torch.float32, True),
        ("sm_120", 128, torch.bfloat16, True),
        ("gfx942", 128, torch.bfloat16, True),
        ("gfx942", 128, torch.float32, True),
    ],
    ids=str,
)
def test_the_hungriest_call_fits_the_card(architecture, head_size, dtype, biased):
    """With a full mask and fp32 scores. A bias brings smaller tiles, so some go without."""
    size = 128
    tensors, _ = model_call(size, head_size, dtype)
    bias = torch.zeros(size, size, dtype=torch.float64)
    options = {"mask": bias == 0, "bias": bias if biased else None, "softcap": 30.0}
    options["dropout_p"] = 0.1
    kernels = aot.compile_call(architecture, "floyd", *tensors, return_lse=True, **options)
    assert len(kernels) == 7
    aot.assert_fit(architecture, kernels)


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
