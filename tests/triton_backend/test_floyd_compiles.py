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
    bias = torch.zeros(size, size, dtype=torch.float64, requires_grad=True)
    options = {"mask": bias == 0, "bias": bias if biased else None, "softcap": 30.0}
    options |= {"dropout_p": 0.1, "lengths": torch.tensor([size])}
    kernels = aot.compile_call(architecture, "floyd", *tensors, return_lse=True, **options)
    assert len(kernels) == 7
    aot.assert_fit(architecture, kernels)


@pytest.mark.parametrize(
    ("architecture", "size", "dtype"),
    [
        ("sm_90", 64, torch.float16),
        ("sm_89", 64, torch.float16),
        ("sm_100", 64, torch.bfloat16),
        ("sm_120", 16, torch.bfloat16),
        ("gfx942", 64, torch.float16),
        ("gfx942", 32, torch.float32),
    ],
    ids=str,
)
def test_a_small_graph_takes_a_stage_less_and_fits(architecture, size, dtype):
    tensors, mask = model_call(size, 128, dtype)
    options = {"mask": mask, "bias": torch.zeros(size, 1, size, requires_grad=True)}
    kernels = aot.compile_call(architecture, "floyd", *tensors, lengths=[size], **options)
    assert len(kernels) == 6
    aot.assert_fit(architecture, kernels)


@pytest.mark.parametrize(("head_size", "blocks"), [(64, 3), (128, 2)])
def test_several_blocks_of_jk_gradients_share_a_multiprocessor(head_size, blocks):
    tensors, _ = model_call(128, head_size)
    kernels = {kernel.name: kernel for kernel in aot.compile_call("sm_90", "floyd", *tensors)}
    assert blocks * kernels["jk_gradients"].shared <= aot.DEVICES["sm_90"].shared_memory


@pytest.mark.parametrize("head_size", [40, 64])
def test_hopper_gets_its_matrix_instructions_and_vector_loads(head_size):
    tensors, _ = model_call(100, head_size)
    for kernel in aot.compile_call("sm_90", "floyd", *tensors):
        assert "wgmma" in kernel.assembly, kernel
        assert not re.search(r"(ld|st)\.global\.b16", kernel.assembly), kernel


@pytest.mark.parametrize("sizes", [(17, 24, 32), (33, 48, 64), (65, 80, 200), (129, 160, 192)])
def test_graph_sizes_share_compilations(sizes):
    """The lengths are slices of one tensor, so their alignment changes too."""
    compilations = set()
    for size, lengths in zip(sizes, (torch.tensor(sizes) - 1).split(1), strict=True):
        tensors, mask = model_call(size)
        kernels = aot.compile_call("sm_90", "floyd", *tensors, mask=mask, lengths=lengths)
        compilations.add(frozenset(kernel.hash for kernel in kernels))
    assert len(compilations) == 1
