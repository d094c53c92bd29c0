"""What the backend takes on each card, where it ranks, and what it says without its software."""

import dataclasses
import sys
import warnings

import pytest
import torch
from helpers import python

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch._select import override, selector
from attn_dispatch.testing import pretend_device
from attn_dispatch_cudnn import layout, library

HALF, BRAIN = torch.float16, torch.bfloat16


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def explain(op, card, shape, dtype=BRAIN, train=False, **options):
    device = dataclasses.replace(KNOWN_DEVICES["b200"], architecture=card)
    q = meta(*shape, dtype=dtype).requires_grad_(train)
    return ad.explain(op, q, q, q, **options, device=KNOWN_DEVICES.get(card, device))


def masked(card, shape=(2, 4, 1024, 128), block_size=64, **options):
    blocks = -(-shape[2] // block_size)
    mask = meta(1, blocks, blocks, dtype=torch.bool)
    return explain("block_sparse", card, shape, block_mask=mask, block_size=block_size, **options)


def tiled(card, canvas=(8, 16, 16), tile=(2, 8, 8), text=0, **options):
    shape = (2, 4, canvas[0] * canvas[1] * canvas[2] + text, 128)
    options = {"canvas": canvas, "tile": tile, "window": (1, 1, 1), "order": "raster"} | options
    return explain("sliding_tile", card, shape, **options)


def last_verdict(choice):
    return [verdict for verdict in choice.verdicts if verdict.backend == "cudnn"][-1]


@pytest.mark.parametrize(
    ("build", "card", "options", "reason"),
    [
        (masked, "a100", {}, "runs on nvidia cuda sm_100/sm_103/sm_110/sm_120/sm_121/sm_90"),
        (masked, "rtx5090", {"train": True}, "runs on nvidia cuda sm_100/sm_103/sm_110/sm_90,"),
        (masked, "rtx5090", {"shape": (1, 1, 64, 64)}, "head size 64; on sm_120 it takes"),
        (masked, "b200", {"dtype": HALF}, "or blocks of 64 in bfloat16 at 128"),
        (masked, "b200", {"shape": (1, 1, 64, 96)}, "head size 96; on sm_100"),
        (masked, "b200", {"dtype": HALF, "block_size": 128, "train": True}, "not torch.float16"),
        (masked, "h200", {"shape": (1, 1, 128, 64), "block_size": 128, "train": True}, "size 64"),
        (masked, "h200", {"train": True, "return_lse": True}, "no gradient through the LSE"),
        (masked, "h200", {"block_size": 96}, "`block_size` is 96 tokens; it takes multiples of 64"),
        (masked, "b200", {"kv_block_sizes": meta(2, 16)}, "2 entries; on sm_100 the batch shares"),
        (masked, "sm_110", {"shape": (1, 1, 99, 64), "block_size": 128, "train": True}, "full"),
        (masked, "b200", {"scale": 0.0}, "`scale` is 0"),
        (masked, "rtx5090", {"scale": -1.0}, "`scale` is -1"),
        (masked, "h200", {"scale": 1e-50}, "`scale` is 1e-50"),
        (masked, "h200", {"scale": 1e6}, "`scale` is 1e+06"),
        (masked, "h200", {"shape": (2**15, 2, 64, 64)}, "65536 heads"),
        (masked, "h200", {"shape": (64, 64, 4096, 128)}, f"{2**31} elements"),
        (masked, "h200", {"shape": (1, 4, 2**20, 128)}, f"{2**30} places"),
        (tiled, "b200", {"tile": (3, 5, 5)}, "a tile holds 75 tokens"),
        (tiled, "b200", {"canvas": (3, 3, 16), "tile": (4, 4, 4)}, "a tile holds 36 tokens"),
        (tiled, "b200", {"text": 9, "text_len": meta(2)}, "`text_len` has 2 entries"),
    ],
)
def test_refusals(build, card, options, reason):
    assert reason in "; ".join(last_verdict(build(card, **options)).reasons)


@pytest.mark.parametrize(
    ("build", "card", "options", "forward", "backward"),
    [
        (masked, "b200", {}, "cudnn", "cudnn"),
        (masked, "sm_103", {"shape": (1, 1, 99, 64), "block_size": 256}, "cudnn", "cudnn"),
        (masked, "b200", {"dtype": HALF, "block_size": 128}, "cudnn", "triton"),
        (masked, "b200", {"return_lse": True, "kv_block_sizes": meta(16)}, "cudnn", "triton"),
        (masked, "rtx5090", {"dtype": HALF, "kv_block_sizes": meta(2, 16)}, "cudnn", "triton"),
        (masked, "b200", {"block_size": 64, "dtype": torch.float32}, "triton", "triton"),
        (tiled, "b200", {"canvas": (21, 30, 52), "text": 77, "text_len": 9}, "cudnn", "cudnn"),
        (masked, "h200", {"shape": (1, 40, 2**16, 128), "scale": -1.0}, "sm90", "sm90"),
        (masked, "h200", {"shape": (1, 40, 2**16, 96)}, "cudnn", "triton"),
        (masked, "h200", {"shape": (1, 4, 2**12, 96)}, "triton", "triton"),
        (tiled, "h100", {"canvas": (18, 48, 80)}, "sm90", "sm90"),
    ],
)
def test_the_choice(build, card, options, forward, backward):
    choice = build(card, **options, train=True)
    assert (choice.backend, choice.backward_backend) == (forward, backward)


@pytest.mark.parametrize(
    ("choice", "caveat"),
    [
        (lambda: tiled("h200", (32, 64, 64), window=(3, 3, 3)), ""),
        (lambda: tiled("h200", (32, 64, 64)), "a window holds 128 keys"),
        (lambda: masked("h200"), "8192 queries"),
        (lambda: masked("h200", (1, 40, 2**16, 64)), "head size 64"),
    ],
)
def test_on_hopper_it_follows_sm90_and_leads_triton_on_large_problems(choice, caveat):
    verdicts = {verdict.backend: verdict for verdict in choice().verdicts if not verdict.reasons}
    assert verdicts["cudnn"].rank < verdicts["sm90"].rank
    assert (verdicts["cudnn"].rank < verdicts["triton"].rank) == bool(caveat)
    assert caveat in verdicts["cudnn"].caveat


@pytest.mark.parametrize(
    ("canvas", "tile", "block"),
    [((8, 16, 16), (2, 8, 8), 128), ((8, 16, 16), (3, 8, 8), 64), ((3, 16, 16), (2, 8, 8), 64)],
)
def test_larger_blocks_are_taken_unless_they_are_padded_more(canvas, tile, block):
    assert layout.best(tiled("b200", canvas, tile).problem, "forward").block == block


def test_a_video_without_heads_is_judged():
    video = {"canvas": (1, 8, 8), "tile": (1, 8, 8), "window": (1, 1, 1), "order": "tile"}
    assert not last_verdict(explain("sliding_tile", "b200", (1, 0, 64, 128), **video)).reasons


def status():
    return next(record for record in ad.backends() if record.name == "cudnn")


@pytest.mark.parametrize(("version", "reason"), [(None, "is not installed"), ("1.18.0", "is 1.18")])
def test_without_the_extra_calls_go_elsewhere_in_silence(
    installed, fresh_warnings, version, reason
):
    installed["nvidia-cudnn-frontend"] = version
    q, mask = torch.zeros(1, 1, 64, 16, dtype=HALF), torch.ones(1, 1, 1, dtype=torch.bool)
    with pretend_device(KNOWN_DEVICES["b200"]), warnings.catch_warnings():
        warnings.simplefilter("error", ad.BackendWarning)
        assert reason in status().reason and "attn-dispatch[cudnn]" in status().fix
        ad.call("block_sparse", q, q, q, mask, backend="cudnn,triton")
        with pytest.raises(ad.NoBackendError, match=reason):
            ad.call("block_sparse", q, q, q, mask, backend="cudnn")


def test_an_old_dependency_draws_no_warning(installed, fresh_warnings):
    installed["nvidia-cutlass-dsl"] = "4.2.0"
    q, mask = torch.zeros(1, 1, 64, 16, dtype=HALF), torch.ones(1, 1, 1, dtype=torch.bool)
    with pretend_device(KNOWN_DEVICES["h200"]), warnings.catch_warnings():
        warnings.simplefilter("error", ad.BackendWarning)
        ad.call("block_sparse", q, q, q, mask, backend="cudnn,triton")
        assert "not 4.2.0" in str(ad.explain("block_sparse", q, q, q, mask))


def test_a_slow_call_is_not_blamed_on_the_missing_extra(installed, fresh_warnings):
    installed["nvidia-cudnn-frontend"] = None
    q, mask = torch.zeros(1, 1, 64, 16).double(), torch.ones(1, 1, 1, dtype=torch.bool)
    slow = pytest.warns(ad.BackendWarning, match="slow 'reference'")
    with pretend_device(KNOWN_DEVICES["b200"]), slow as caught:
        ad.call("block_sparse", q, q, q, mask)
    assert not any("cudnn" in str(warning.message) for warning in caught)


@pytest.fixture
def broken_install(installed, monkeypatch):
    library.api.cache_clear()
    monkeypatch.setitem(sys.modules, "cudnn.block_sparse_attention.api", None)


@pytest.mark.parametrize(
    ("name", "shape", "comes_first"),
    [
        ("b200", (1, 1, 64, 128), True),
        ("h200", (1, 40, 2**16, 96), True),
        ("h200", (1, 1, 64, 96), False),
    ],
)
def test_the_library_loads_only_to_serve_and_is_passed_over_if_broken(
    broken_install, name, shape, comes_first
):
    problem = masked(name, shape).problem
    with pretend_device(KNOWN_DEVICES[name]):
        assert status().available
        assert selector.choose(problem, override.conditions()).backend == "triton"
        assert ("does not load" in status().reason) == comes_first


def test_a_broken_install_warns_and_the_call_runs(broken_install, fresh_warnings):
    q, mask = torch.ones(1, 1, 64, 64, dtype=HALF), torch.ones(1, 1, 1, dtype=torch.bool)
    passed_over = pytest.warns(ad.BackendWarning, match="'cudnn' is not used: .* does not load")
    with pretend_device(KNOWN_DEVICES["h200"]), passed_over:
        assert torch.equal(ad.call("block_sparse", q, q, q, mask, backend="cudnn,triton"), q)


def test_it_needs_a_compiler_for_triton(installed, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "needs a C compiler" in status().reason


def test_the_plugin_imports_nothing_heavy():
    heavy = "{'cudnn', 'cutlass', 'triton'}"
    code = f"import sys, attn_dispatch_cudnn; assert not {heavy} & sys.modules.keys()"
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
