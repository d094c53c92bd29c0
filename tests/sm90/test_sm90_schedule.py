"""The kernels' schedule arithmetic, compiled for the host, against each op's definition."""

import ctypes
import itertools
import math
from pathlib import Path
from random import Random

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


def meetings_of(host, call, batch, head, watched):
    """How often each kept token of a range meets each visited one. All results are written once."""
    kept, visited = (call.queries, call.keys)[:: 1 if call.direction == abi.FORWARD else -1]

    def counted_by(count):
        meetings = torch.zeros(len(watched), visited, dtype=torch.uint8)
        writes = torch.zeros(kept, dtype=torch.uint8)
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (meetings, writes))
        count(ctypes.byref(call), batch, head, watched.start, len(watched), *pointers)
        assert writes.eq(1).all()
        return meetings

    meetings = counted_by(host.count_meetings)
    if call.direction == abi.FORWARD:
        assert torch.equal(counted_by(host.count_meetings_in_8_bits), meetings)
    return meetings


def assert_covers_exactly(host, op, direction, queries, keys, kv_heads=2, **options):
    q = torch.empty(2, 2, queries, 64, dtype=torch.float16)
    k = q.new_empty(2, kv_heads, keys, 64)
    args = op.normalize(q, k, k, **options)
    call = calls.describe(ad.explain(op.SPEC.name, q, k, k, **options).problem, direction)
    calls.point_at_pattern(call, args)
    visible = op.visible(args, torch.arange(queries)).expand(2, 2, queries, keys)
    for batch, head in itertools.product(range(2), range(2)):
        expected = visible[batch, head] if direction == abi.FORWARD else visible[batch, head].T
        meetings = meetings_of(host, call, batch, head, range(len(expected)))
        assert torch.equal(meetings, expected.to(torch.uint8))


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
@pytest.mark.parametrize("text_first", [False, True])
def test_even_tiles(host, direction, text_first, order, canvas, tile, window, text, text_len):
    length = math.prod(canvas) + text
    options = {"canvas": canvas, "tile": tile, "window": window, "order": order}
    options["text_first"] = text_first
    if text_len:
        options["text_len"] = torch.tensor(text_len)
    assert_covers_exactly(host, sliding_tile, direction, length, length, **options)


def random_video(rng):
    while True:
        tile = [rng.choice((1, 2, 3, 4, 5, 8, 13)) for _ in range(3)]
        counts = [rng.randint(1, 7) for _ in range(3)]
        order = rng.choice(("raster", "raster", "tile"))
        cuts = [rng.randrange(side) * (order == "raster") for side in tile]
        canvas = [n * side - cut for n, side, cut in zip(counts, tile, cuts, strict=True)]
        if math.prod(canvas) <= 1500:
            break
    windows = [[rng.choice((1, 3, 3, 5, n)) for n in counts] for _ in range(2)]
    text = rng.choice((0, 0, 1, 64, 70, 200))
    options = {"canvas": canvas, "tile": tile, "order": order, "text_first": rng.random() < 0.5}
    options["window"] = rng.choice((windows, windows[0], [windows[0], counts], counts))
    options["text_len"] = rng.choice((None, torch.tensor([rng.randint(0, text), 0])))
    return math.prod(canvas) + text, options


@DIRECTIONS
@pytest.mark.parametrize("seed", range(8))
def test_random_ragged_tiles(host, direction, seed):
    rng = Random(seed)
    for _ in range(25):
        length, options = random_video(rng)
        kv_heads = rng.randint(1, 2)
        assert_covers_exactly(host, sliding_tile, direction, length, length, kv_heads, **options)


@DIRECTIONS
@pytest.mark.parametrize("tile", [(2**31 - 1,) * 3, (2, 2**31 - 1, 4), (2**16, 2**16, 3)])
def test_huge_tiles_and_windows(host, direction, tile):
    options = {"canvas": (5, 8, 13), "tile": tile, "order": "raster"}
    options["window"] = [(1, 1, 1), (2**31 - 1, 2**31 - 2, 3)]
    assert_covers_exactly(host, sliding_tile, direction, 530, 530, **options)


def met_on_axis(direction, place, size, side, window):
    tiles = torch.arange(size) // side
    queries, keys = (tiles[place], tiles) if direction == abi.FORWARD else (tiles, tiles[place])
    first = sliding_tile.window_start(queries, window, math.ceil(size / side))
    return (first <= keys) & (keys < first + window)


@DIRECTIONS
@pytest.mark.parametrize(
    ("canvas", "tile", "window", "text"),
    [
        ((33, 45, 80), (6, 8, 8), (3, 3, 5), 256),
        ((13, 30, 45), (4, 8, 8), (3, 3, 3), 226),
        ((31, 22, 40), (3, 5, 7), (5, 1, 3), 0),
        ((28, 30, 53), (1, 1, 1), (3, 7, 7), 256),
        ((1, 85, 48), (1, 16, 16), (1, 3, 3), 512),
        ((255, 256, 257), (4, 8, 8), (3, 3, 3), 256),  # 2^24 tokens, the most that it takes
    ],
)
def test_large_canvases(host, direction, canvas, tile, window, text):
    q = torch.empty(1, 1, text + math.prod(canvas), 64, dtype=torch.float16, device="meta")
    options = {"canvas": canvas, "tile": tile, "window": window, "order": "raster"}
    explained = ad.explain("sliding_tile", q, q, q, text_first=True, device="h100", **options)
    call = calls.describe(explained.problem, direction)
    for token in math.prod(canvas) * 5 // 11, math.prod(canvas) - 1:
        place = torch.unravel_index(torch.tensor(token), canvas)
        t, h, w = map(met_on_axis, [direction] * 3, place, canvas, tile, window)
        (meetings,) = meetings_of(host, call, 0, 0, range(text + token, text + token + 1))
        assert meetings[:text].eq(1).all()
        assert torch.equal(meetings[text:].view(canvas), (t[:, None, None] & h[:, None] & w).byte())


@DIRECTIONS
def test_a_ragged_canvas_needs_little_padding(host, direction):
    q = torch.empty(1, 2, 21 * 30 * 52, 64, dtype=torch.float16, device="meta")
    options = {"canvas": (21, 30, 52), "tile": (4, 8, 8), "order": "raster"}
    both = ad.explain(
        "sliding_tile", q, q, q, window=[(3, 3, 3), (6, 4, 7)], device="h100", **options
    )
    call = calls.describe(both.problem, direction)
    sparse = sliding_tile.normalize(q, q, q, window=(3, 3, 3), **options)
    scores = sliding_tile.flops(sparse) / (2 * 4 * 64)
    assert scores <= 64 * 64 * host.count_blocks(ctypes.byref(call), 0) <= 1.1 * scores
    assert host.count_blocks(ctypes.byref(call), 1) == math.ceil(q.shape[2] / 64) ** 2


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
