"""The tiled kernels on inputs and paths that the conformance suite does not reach on a CPU."""

import dataclasses
import math

import pytest
import torch
import triton
import triton.language as tl

import attn_dispatch as ad
from attn_dispatch._contract import checks
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch._select import registry
from attn_dispatch.testing import Case, Maker, pretend_device
from attn_dispatch.testing._verify import Trial
from attn_dispatch.testing.cases.block_sparse import with_valid_sizes
from attn_dispatch.testing.cases.sliding_chunk_2d import BIASES, image
from attn_dispatch.testing.cases.sliding_tile import video
from attn_dispatch_triton.tiled import (
    block_sparse,
    chunk_bias_gradient,
    chunk_neighbor,
    driver,
    sliding_chunk_2d,
)
from attn_dispatch_triton.tiled.schedule import divide, hidden, reciprocal_of, revealed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check(op, build, dtype=torch.float32):
    """Hold the output, the LSE and every gradient to the conformance suite's accuracy rule."""
    trial = Trial(op, Case("test", build, lse_gradient=True), Maker(dtype, DEVICE), train=True)
    trial.judge(trial.run_watched(["triton"]))


@pytest.fixture(autouse=True)
def fresh_plans():
    """Plans keep launches, which must not carry a patched constant from test to test."""
    registry.changed()
    yield
    registry.changed()


@pytest.fixture
def unchecked_lengths(monkeypatch):
    """As on a GPU, where nobody reads the lengths before the kernel does."""
    monkeypatch.setattr(checks, "check_range", lambda *_: None)


@pytest.fixture
def descriptors(monkeypatch):
    """Takes Hopper's path, and yields the tensor descriptors that it makes."""
    made, make = [], driver.TensorDescriptor
    monkeypatch.setattr(driver, "TensorDescriptor", lambda *a: made.append(make(*a)) or made[-1])
    if DEVICE == "cpu":
        with pretend_device(dataclasses.replace(KNOWN_DEVICES["h100"], type="cpu")):
            yield made
    elif torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    else:
        yield made


@pytest.mark.usefixtures("unchecked_lengths")
@pytest.mark.parametrize(("dtype", "far"), [(torch.int32, 2**31 - 1), (torch.int64, 2**32 + 5)])
class TestLengthsAreClamped:
    def test_block_sizes(self, dtype, far):
        def build(make):
            call = make.qkv(1, 1, 64, 16, kv_length=300)
            call |= {"block_mask": make.chance(1, 1, 5, p=1)}
            return with_valid_sizes(call, make.ints([-1, far, -far, 65, far], dtype))

        check("block_sparse", build)

    def test_text_lengths(self, dtype, far):
        def build(make):
            options = {"batch": 2, "text": 9, "text_len": [9, 0]}
            call = video(make, (1, 4, 8), (1, 4, 8), (1, 1, 1), "tile", head_size=16, **options)
            return call | {"text_len": make.ints([far, -far], dtype)}

        check("sliding_tile", build)


def test_block_lists_longer_than_one_scan(monkeypatch):
    monkeypatch.setattr(block_sparse, "SCAN_WIDTH", 2)
    check("block_sparse", lambda m: m.qkv(1, 1, 300, 16) | {"block_mask": m.chance(1, 5, 5)})


def test_strided_mask_and_sizes():
    def build(make):
        call = make.qkv(2, 2, 70, 16, kv_length=190) | {"block_mask": make.chance(2, 3, 2).mT}
        sizes = make.ints([[64, 0, 3], [9, 0, 64], [30, 0, 62]]).T[::2]
        return call | {"kv_block_sizes": sizes}

    check("block_sparse", build)


def test_strided_text_lengths():
    def build(make):
        options = {"batch": 2, "text": 9, "text_len": make.ints([0, 7, 0, 2])[1::2]}
        return video(make, (1, 4, 8), (1, 4, 8), (1, 1, 1), "tile", head_size=16, **options)

    check("sliding_tile", build)


@pytest.mark.parametrize("block_size", [64, 128])
def test_descriptors_never_read_padded_keys(descriptors, block_size):
    def build(make):
        call = make.qkv(2, 2, 70, 72, kv_heads=1, kv_length=2 * block_size + 7)
        call |= {"block_mask": make.chance(1, -(-70 // block_size), 3, p=1)}
        sizes = make.ints([[block_size, 5, 7], [1, block_size - 1, 3]])
        return with_valid_sizes(call | {"block_size": block_size}, sizes)

    check("block_sparse", build, torch.float16)
    assert len(descriptors) == 6


@pytest.mark.parametrize(("order", "canvas"), [("tile", (2, 8, 24)), ("raster", (3, 8, 19))])
@pytest.mark.parametrize("text_first", [False, True])
def test_descriptors_cover_windows_and_ragged_edges(descriptors, order, canvas, text_first):
    def build(make):
        options = {"heads": 2, "kv_heads": 1, "text": 9, "text_len": 4, "head_size": 128}
        options["text_first"] = text_first
        return video(make, canvas, (2, 8, 8), [(1, 1, 1), (2, 1, 3)], order, **options)

    check("sliding_tile", build, torch.float16)
    assert len(descriptors) == 6


@pytest.mark.parametrize("axis", range(3))
def test_keys_know_the_shifted_windows_that_see_them(axis):
    def along(size):
        return tuple(size if a == axis else 1 for a in range(3))

    windows = [along(3), along(5)]
    check(
        "sliding_tile",
        lambda m: video(m, along(13), along(2), windows, "raster", heads=2, head_size=16),
    )


def test_global_tokens_are_merged_from_parts(monkeypatch):
    monkeypatch.setattr(sliding_chunk_2d, "PART_TOKENS", 128)
    options = {"heads": 2, "kv_heads": 1, "num_global": 2, "biases": BIASES[1:], "head_size": 16}
    check("sliding_chunk_2d", lambda make: image(make, (12, 22), 6, **options))


@pytest.mark.parametrize("grid", [(9, 1), (1, 9), (1, 1)])
def test_biases_on_a_single_row_or_column(grid):
    options = {"num_global": 1, "biases": BIASES, "head_size": 16}
    check("sliding_chunk_2d", lambda make: image(make, grid, 2, **options))


def test_every_head_reads_the_corners_of_its_own_bias():
    options = {"heads": 2, "biases": BIASES[:1], "head_size": 16}
    check("sliding_chunk_2d", lambda make: image(make, (2, 2), 1, **options))


def test_a_neighbor_on_the_device_is_loaded_and_clamped(monkeypatch):
    def as_on_a_gpu(neighbor):
        return chunk_neighbor.Offset(neighbor_stride=2), (9 * neighbor).repeat_interleave(2).to(
            DEVICE
        )

    monkeypatch.setattr(chunk_neighbor, "for_launch", as_on_a_gpu)
    options = {"biases": BIASES[:1], "head_size": 16}
    check(
        "sliding_chunk_2d", lambda make: image(make, (4, 3), 2, **options) | {"neighbor": (1, -1)}
    )


@triton.jit
def _quotients(numbers, quotients, divisor):
    lane = tl.arange(0, 8)
    tl.store(quotients + lane, divide(tl.load(numbers + lane), *revealed(divisor))[0])


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16 + 1, 2**29 - 1, 2**29])
def test_division_by_multiplying_is_exact_up_to_31_bits(divisor):
    last = (2**31 - 1) // divisor * divisor
    numbers = [0, 1, divisor - 1, divisor, last - 1, last, 2**31 - 2, 2**31 - 1]
    given = torch.tensor(numbers, dtype=torch.int32, device=DEVICE)
    quotients = torch.empty_like(given)
    _quotients[(1,)](given, quotients, hidden((divisor, reciprocal_of(divisor))))
    assert quotients.tolist() == [number // divisor for number in numbers]


def test_bias_gradients_are_summed_over_splits(monkeypatch):
    monkeypatch.setattr(chunk_bias_gradient, "_share", lambda *_: 5)
    options = {"batch": 3, "num_global": 1, "biases": BIASES, "head_size": 16}
    check("sliding_chunk_2d", lambda make: image(make, (3, 7), 2, **options))


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_bias_that_hides_the_first_key_tiles(lowest):
    def build(make):
        call = image(make, (16, 8), 8, head_size=16)
        bias = torch.zeros(1, 31, 31, device=DEVICE)
        bias[:, 16:] = lowest  # The rows above the query, which its walk meets first.
        return call | {"rel_bias": bias}

    trial = Trial("sliding_chunk_2d", Case("test", build), Maker(torch.half, DEVICE), train=False)
    trial.judge(trial.run_watched(["triton"]))


def test_limits_are_refused_with_their_reason():
    make = Maker(torch.float32, DEVICE)
    call = make.qkv(1, 1, 32, 16) | {"block_mask": make.chance(1, 1, 1), "block_size": 32}
    with pytest.raises(ad.NoBackendError, match="block_size must be one of"):
        ad.block_sparse(**call, backend="triton")
    with pytest.raises(ad.NoBackendError, match="window must be at most 256"):
        ad.sliding_chunk_2d(**image(make, (1, 257), 257), backend="triton")
    call = image(make, (2, 33), 33, biases=BIASES[:1])
    call["rel_bias"].requires_grad_()
    with pytest.raises(ad.NoBackendError, match="gradient of rel_bias needs a window of at most"):
        ad.sliding_chunk_2d(**call, backend="triton")
