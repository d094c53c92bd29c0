"""The tiled kernels compile for each card, fit it, and are not compiled again for new sizes."""

import math

import aot
import pytest
import torch


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def qkv(tokens, size, dtype, batch=1, heads=2, kv_heads=2):
    return [empty(batch, count, tokens, size, dtype=dtype) for count in (heads, kv_heads, kv_heads)]


def blocks(tokens=640, block_size=64, size=128, dtype=torch.bfloat16, **shape):
    count = -(-tokens // block_size)
    options = {"block_size": block_size, "kv_block_sizes": torch.ones(count, dtype=torch.int32)}
    mask = torch.ones(1, count, count, dtype=torch.bool)
    return "block_sparse", [*qkv(tokens, size, dtype, **shape), mask], options


def tiles(canvas=(12, 16, 24), window=(1, 1, 3), text=0, **shape):
    options = {"canvas": canvas, "tile": (6, 8, 8), "window": window, "order": "raster"}
    return "sliding_tile", qkv(math.prod(canvas) + text, 128, torch.bfloat16, **shape), options


def chunks(size=32, dtype=torch.float16, grid=(28, 28), window=7, num_global=1, **options):
    options |= {"grid": grid, "window": window, "num_global": num_global}
    options["rel_bias"] = empty(2, 4 * window - 1, 4 * window - 1, dtype=torch.float32)
    options["global_bias"] = empty(2, num_global, dtype=torch.float32)
    return "sliding_chunk_2d", qkv(num_global + math.prod(grid), size, dtype), options


def compiled(architecture, call):
    op, tensors, options = call
    return aot.compile_call(architecture, op, *tensors, **options)


def main_loops(kernels):
    loops = [kernel for kernel in kernels if kernel.name.startswith("tiled_")]
    assert len(loops) == 3
    return loops


CALLS = {
    "block_sparse": blocks(),
    "sliding_tile": tiles(),
    "sliding_chunk_2d": chunks(),
    "widest": chunks(256, torch.bfloat16),
    "widest fp32": chunks(256, torch.float32),
}
TARGETS = [(name, card) for name in CALLS for card in ("sm_80", "sm_90", "gfx942")]
# The calls that come nearest to the limits of the other cards.
CALLS |= {
    "widest blocks": blocks(block_size=128, size=256),
    "fp32": blocks(size=64, dtype=torch.float32),
}
CALLS |= {"patches": chunks(window=3, mode="exact"), "neighbor": chunks(neighbor=(1, -1))}
TARGETS += [(name, card) for name in ("patches", "neighbor") for card in ("sm_90", "gfx942")]
TARGETS += [("widest fp32", card) for card in ("sm_86", "sm_120")]
TARGETS += [("sliding_tile", card) for card in ("sm_89", "sm_100", "sm_120")]
TARGETS += [
    ("widest blocks", "sm_90"),
    ("widest blocks", "sm_100"),
    ("widest", "sm_100"),
    ("fp32", "sm_100"),
]


@pytest.mark.parametrize(("name", "architecture"), TARGETS)
def test_kernels_fit_the_card(name, architecture):
    kernels = compiled(architecture, CALLS[name])
    aot.assert_fit(architecture, kernels)
    main_loops(kernels)


@pytest.mark.parametrize(
    ("name", "architecture", "instructions"),
    [
        ("block_sparse", "sm_90", ("wgmma", "cp.async.bulk.tensor")),
        ("sliding_tile", "sm_90", ("wgmma", "cp.async.bulk.tensor")),
        ("sliding_chunk_2d", "sm_90", ("wgmma", "cp.async.cg")),
        ("block_sparse", "sm_80", ("mma.sync", "cp.async.cg")),
        ("sliding_tile", "sm_80", ("mma.sync", "cp.async.cg")),
    ],
)
def test_main_loops_use_tensor_cores_and_asynchronous_loads(name, architecture, instructions):
    for kernel in main_loops(compiled(architecture, CALLS[name])):
        for instruction in instructions:
            assert instruction in kernel.assembly, kernel


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("block_sparse", blocks(16, batch=3, heads=16, kv_heads=1)),
        ("block_sparse", blocks(1025, heads=1, kv_heads=1)),
        ("sliding_tile", tiles((7, 17, 32), [(1, 3, 1), (2, 1, 4)], text=16, batch=2)),
        ("sliding_chunk_2d", chunks(grid=(32, 24), window=8, num_global=16, mode="cyclic")),
        ("sliding_chunk_2d", chunks(24, grid=(1, 16), window=16, mode="exact")),
        ("patches", chunks(24, grid=(1, 5), window=1)),
        ("patches", chunks(grid=(9, 9), window=3, num_global=16, mode="cyclic")),
        *(("neighbor", chunks(neighbor=offset)) for offset in ((0, 0), (-1, 1), (0, -1), (1, 0))),
    ],
)
def test_new_sizes_windows_and_modes_compile_nothing(name, other):
    first, second = ({k.hash for k in compiled("sm_90", call)} for call in (CALLS[name], other))
    assert first == second


def test_a_video_backward_that_spills_keeps_all_its_registers():
    _, *backward = main_loops(compiled("sm_80", CALLS["sliding_tile"]))
    assert [kernel.registers for kernel in backward] == [255, 255]
