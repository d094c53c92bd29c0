"""What the backend takes and declines, and which tensors it reads in place."""

import dataclasses
import math
import runpy
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import attn_dispatch as ad
import attn_dispatch_reference
from attn_dispatch_sm90 import KERNELS, abi, calls, torch_private
from attn_dispatch_triton.limits import RANK as TRITON_RANK


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem_of(op, shape, **options):
    q = meta(*shape)
    return ad.explain(op, q, q, q, device="h100", **options).problem


def reasons(problem):
    kernel = next(kernel for kernel in KERNELS if kernel.op == problem.op)
    return "; ".join(kernel.check(problem))


def tiles(canvas, tile, window=(1, 1, 1), *, batch=1, text=0, head_size=128, **options):
    options |= {"canvas": canvas, "tile": tile, "window": window, "order": "raster"}
    shape = (batch, 1, math.prod(canvas) + text, head_size)
    return problem_of("sliding_tile", shape, **options)


def blocks(tokens, block_size, **options):
    mask = meta(1, 1, *[-(-tokens // block_size)] * 2, dtype=torch.bool)
    options |= {"block_mask": mask, "block_size": block_size}
    return problem_of("block_sparse", (1, 1, tokens, 64), **options)


def ranks(problem):
    """Of the forward and the backward."""
    kernels = [kernel for kernel in KERNELS if kernel.op == problem.op and not kernel.permission]
    return [kernel.rank(problem) if callable(kernel.rank) else kernel.rank for kernel in kernels]


def test_only_nvidia_9_0_is_a_target():
    hopper = blocks(64, 64).device
    others = [{"architecture": name} for name in ("sm_80", "sm_89", "sm_100", "sm_120")]
    others.append({"vendor": "amd", "architecture": "gfx90a"})
    for kernel in KERNELS:
        (target,) = kernel.targets
        assert target.matches(hopper)
        assert not any(target.matches(dataclasses.replace(hopper, **other)) for other in others)


def test_limits_have_reasons():
    assert reasons(tiles((6, 16, 16), (6, 8, 8))) == reasons(blocks(1000, 256)) == ""
    assert reasons(tiles((7, 15, 16), (6, 4, 4))) == reasons(tiles((2**25, 1, 1), (64, 1, 1))) == ""
    assert "cut short" in reasons(tiles((2**24, 1, 1), (63, 1, 1), text=1))
    assert "all heads hold 1073741824 tiles" in reasons(
        tiles((1, 1, 2**10), (1, 1, 1), batch=2**20)
    )
    assert "runs of 64 tokens" in reasons(tiles((6, 16, 16), (6, 8, 8), batch=2**26))
    assert "block_size is 32" in reasons(blocks(1000, 32))
    assert "a sequence has" in reasons(blocks(2**29 + 1, 256))


@pytest.mark.parametrize("build", [partial(tiles, (6, 16, 16), (4, 8, 8)), partial(blocks, 99, 64)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_huge_scale_is_left_to_reference(build, sign):
    (backend,) = attn_dispatch_reference.attn_dispatch_backends()
    reference = min(kernel.rank for kernel in backend.kernels)
    assert min(ranks(build(scale=sign * 2.0**16))) > TRITON_RANK
    assert max(ranks(build(scale=sign * 1e9))) < reference
    assert reasons(build(scale=sign * 1e38)) == ""
    assert "`scale`" in reasons(build(scale=sign * 3e38))


@pytest.mark.parametrize(
    ("changes", "strides", "copies"),
    [
        ({}, (0, 128, 512), 2),
        ({}, (0, 0, 128), 2 / 4),
        ({"window": (6, 4, 7)}, (0, 128, 512), 0),
        ({"tile": (7, 6, 4), "order": "tile"}, (0, 128, 512), 0),
    ],
)
def test_the_forward_packs_only_what_it_must(built_library, changes, strides, copies):
    shape = (1, 4, 21 * 30 * 52, 128)
    options = {"canvas": (21, 30, 52), "tile": (4, 8, 8), "window": (3, 3, 3), "order": "raster"}
    template = calls.describe(problem_of("sliding_tile", shape, **options | changes), abi.FORWARD)
    template.k = template.v = (None, *strides)
    found = built_library.attn_sm90_workspace_bytes(template) / meta(*shape).nbytes
    assert found == pytest.approx(copies, abs=0.01)


def test_aligned_views_are_read_in_place():
    packed = torch.empty(2, 10, 3, 4, 64, dtype=torch.float16)
    for view in packed[:, :, 1].transpose(1, 2), packed[:1, :1, 0].expand(2, 5, 4, 64):
        assert calls.addressable(view)[0] is view


@pytest.mark.parametrize(
    "view",
    [
        lambda flat: flat[1:513].view(1, 2, 4, 64),
        lambda flat: flat[:512].view(1, 2, 64, 4).mT,
        lambda flat: flat[:544].view(1, 2, 4, 68)[..., :64],
    ],
)
def test_other_views_are_copied(view):
    tensor = view(torch.arange(600, dtype=torch.float16))
    copy, strides = calls.addressable(tensor)
    assert torch.equal(copy, tensor)
    assert copy.data_ptr() % 16 == 0
    assert strides == (0, 256, 64)


@pytest.mark.parametrize(
    ("stored", "strides"),
    [((1, 1, 1, 1), (0, 0, 0)), ((2, 1, 5, 64), (320, 0, 64)), ((1, 3, 1, 1), (0, 64, 0))],
)
def test_a_copy_keeps_expanded_axes_expanded(stored, strides):
    misaligned = torch.arange(700, dtype=torch.float16)[1 : 1 + torch.Size(stored).numel()]
    tensor = misaligned.view(stored).expand(2, 3, 5, 64)
    copy, found = calls.addressable(tensor)
    assert torch.equal(copy, tensor)
    assert found == strides
    assert copy.untyped_storage().nbytes() == 2 * 64 * torch.Size(stored[:3]).numel()


def test_batch_and_head_strides_that_no_tma_axis_spans_are_copied():
    tensor = meta(2**36).as_strided((2, 2, 4, 64), (2**35 + 8, 256, 64, 1))
    assert calls.addressable(tensor)[1] == (512, 256, 64)


def test_the_stream_is_found_without_torchs_private_name(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda i: SimpleNamespace(cuda_stream=40 + i))
    assert runpy.run_path(torch_private.__file__)["stream_handle"](2) == 42
