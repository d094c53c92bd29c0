"""The kernels' schedule arithmetic, compiled for the host, against each op's definition."""

import ctypes
import itertools
import math
from pathlib import Path

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.ops import block_sparse, sliding_tile
from attn_dispatch_sm90 import abi, calls

DIRECTIONS = pytest.mark.parametrize("direction", [abi.FORWARD, abi.BACKWARD])


@pytest.fixture(scope="module")
def host(compile_for_host, tmp_path_factory):
    source = Path(__file__).with_name("schedule_on_host.cpp").read_text()
    host = ctypes.CDLL(compile_for_host(source, tmp_path_factory.mktemp("host") / "schedule.so"))
    host.ring_orders_agree.restype = ctypes.c_bool
    return host


def assert_covers_exactly(host, op, direction, queries, keys, **options):
    q, k = (torch.empty(2, 2, length, 64, dtype=torch.float16) for length in (queries, keys))
    args = op.normalize(q, k, k, **options)
    call = calls.describe(ad.explain(op.SPEC.name, q, k, k, **options).problem, direction)
    _alive = calls.point_at_pattern(call, args)
    visible = op.visible(args, torch.arange(queries)).expand(2, 2, queries, keys)
    for batch, head in itertools.product(range(2), range(2)):
        expected = visible[batch, head] if direction == abi.FORWARD else visible[batch, head].T
        meetings = torch.zeros(expected.shape, dtype=torch.uint8)
        writes = torch.zeros(len(expected), dtype=torch.uint8)
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (meetings, writes))
        host.count_meetings(ctypes.byref(call), batch, head, *pointers)
        assert torch.equal(meetings, expected.to(torch.uint8))
        assert writes.eq(1).all()


@DIRECTIONS
@pytest.mark.parametrize("order", ["tile", "raster"])
@pytest.mark.parametrize(
    ("canvas", "tile", "window", "text", "text_len"),
    [
        ((4, 12, 28), (4, 4, 4), [(1, 3, 5), (1, 1, 3)], 0, None),
        ((12, 8, 24), (4, 4, 4), [(3, 1, 3), (1, 2, 5)], 70, [66, 1]),
        ((10, 8, 16), (2, 8, 8), [(3, 1, 1), (5, 1, 2)], 130, [65, 0]),
        ((6, 16, 12), (6, 8, 4), [(1, 1, 1), (1, 2, 1)], 70, [-4, 2**40]),
        ((64, 3, 6), (32, 1, 6), [(1, 1, 1), (2, 3, 1)], 1, None),
        ((1, 4, 256), (1, 1, 128), [(1, 3, 1), (1, 4, 2)], 64, [63]),
    ],
)
def test_sliding_tile(host, direction, order, canvas, tile, window, text, text_len):
    length = math.prod(canvas) + text
    options = {"canvas": canvas, "tile": tile, "window": window, "order": order}
    if text_len:
        options["text_len"] = torch.tensor(text_len)
    assert_covers_exactly(host, sliding_tile, direction, length, length, **options)


@DIRECTIONS
@pytest.mark.parametrize("block_size", [64, 128, 256])
@pytest.mark.parametrize("planes", [(2, 2), (1, 2), (2, 1)])
def test_block_sparse(host, direction, block_size, planes):
    generator = torch.Generator().manual_seed(0)
    mask = (torch.rand(*planes, 10, 5, generator=generator) < 0.6).mT
    sizes = [0, 1, block_size - 1, 999, 32, 64, -3, 33, block_size // 2 + 1, 2]
    sizes = [sizes, [size % 31 for size in reversed(sizes)]]
    options = {"block_mask": mask, "block_size": block_size}
    options["kv_block_sizes"] = torch.tensor(sizes, dtype=torch.int32).T.contiguous().T
    lengths = 4 * block_size + 9, 9 * block_size + 7
    assert_covers_exactly(host, block_sparse, direction, *lengths, **options)


@pytest.mark.parametrize("visits_per_step", [1, 2])
def test_consumers_find_their_steps_in_the_ring(host, visits_per_step):
    for first, second in itertools.product(range(9), repeat=2):
        for shared in range(min(first, second) + 1):
            assert host.ring_orders_agree(shared, first, second, visits_per_step)
