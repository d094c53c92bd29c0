"""What the tests that need a Hopper GPU share."""

import pytest
import torch

from attn_dispatch.testing import Case, Cell, run_cell
from attn_dispatch.testing.cases.block_sparse import with_valid_sizes
from attn_dispatch.testing.cases.sliding_tile import video

ON_HOPPER = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs a Hopper GPU",
    ),
]
DTYPES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def assert_conforms(op, build, dtype, **traits):
    case = Case("load", build, **traits)
    for direction in "forward", "backward":
        outcome = run_cell(Cell(op, "load", "sm90", "cuda", dtype, direction), case)
        assert outcome.status == "passed", outcome.reason


def need_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def uneven_blocks(make, head_size, heads=24, blocks=41):
    call = make.qkv(1, heads, 64 * 13 - 5, head_size, kv_heads=heads // 2, kv_length=64 * blocks)
    density = torch.tensor([1, 1, 0, 0.9, 0.5, 0.5, 0.1, 1, 0, 0, 0.9, 0.9, 0.3])
    mask = torch.stack([make.chance(heads, blocks, p=p) for p in density], 1)
    sizes = (make.permutation(blocks) * 7 % 90).clamp(max=64)
    return with_valid_sizes(call | {"block_mask": mask}, sizes)


def odd_tiles(make, head_size, heads=16, depth=9):
    windows = [(1, 1, 3), (3, 2, 1)] * (heads // 2)
    options = {"heads": heads, "text": 70, "text_len": 66, "head_size": head_size}
    return video(make, (depth, 16, 24), (3, 8, 8), windows, "raster", **options)


def ragged_tiles(make, head_size, heads=16, depth=9):
    windows = [(1, 1, 3), (3, 3, 1), (9, 9, 9), (1, 3, 3)] * 4
    options = {"heads": heads, "kv_heads": heads // 2, "head_size": head_size}
    options |= {"text": 140, "text_len": 66, "text_first": True}
    return video(make, (depth, 14, 27), (4, 4, 7), windows[:heads], "raster", **options)


SCHEDULES = pytest.mark.parametrize(
    ("op", "load"),
    [("block_sparse", uneven_blocks), ("sliding_tile", odd_tiles), ("sliding_tile", ragged_tiles)],
)
