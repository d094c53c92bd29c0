"""What the conformance cases of `split_k` miss: both schedules, prefill, MLA, bf16 with fp8."""

import math

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch._select import registry
from attn_dispatch.testing import Case, Maker
from attn_dispatch.testing._verify import Trial
from attn_dispatch.testing.cases.split_k import biased, cache, paged, quantized
from attn_dispatch_triton.split_k import schedule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8 = torch.float8_e4m3fn
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture(params=["automatic", "balanced"])
def either_schedule(request, monkeypatch):
    if request.param == "balanced":
        monkeypatch.setattr(schedule, "_automatic_splits", lambda *_: None)
    registry.changed()
    yield
    registry.changed()


def run(call):
    return ad.split_k(**call, return_lse=True, backend="triton")


def judge(call, results):
    """Holds the results to the accuracy rule."""
    trial = Trial("split_k", Case("", lambda _: call), Maker(call["q"].dtype, DEVICE), train=False)
    trial.judge(dict(zip(("out", "lse"), results, strict=True)))


def check(call):
    judge(call, run(call))


def everything(make, lens, capacity, *, fp8, queries=2, window=300, **sizes):
    call = cache(make, capacity, lens, queries=queries, window=window, **sizes)
    batch, heads = call["q"].shape[:2]
    call = paged(make, biased(make, call, batch, 1, queries, capacity, holes=0.2), 16)
    call |= {"softcap": 4.0, "sinks": make.randn(heads, std=3.0)}
    scales = (make.randn(call["k"].shape[1]).float().exp() / 16 for _ in "kv")
    return quantized(call, *scales) if fp8 else call


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_all_options_on_ragged_pages(either_schedule, dtype, fp8):
    make = Maker(dtype, DEVICE)
    check(everything(make, [640, 0, 1, 333], 640, fp8=fp8, head_size=192, value_size=128))


@pytest.mark.parametrize("window", [None, 70])
def test_each_tile_of_rows_has_its_own_keys(either_schedule, window):
    make = Maker(torch.float16, DEVICE)
    sizes = {"heads": 3, "kv_heads": 1, "queries": 90, "head_size": 16}
    call = cache(make, 400, [400, 50, 131], [0, 0, 60], window=window, **sizes)
    check(call | {"sinks": make.randn(3)})


@pytest.mark.parametrize("num_splits", [1, 3])
def test_a_prefill_skips_the_keys_that_its_queries_cannot_see(num_splits):
    call = Maker(torch.float16, DEVICE).qkv(1, 1, 384, 16) | {"window": 40}
    clean = run(call | {"num_splits": num_splits})[0]
    # A value that was read and then masked would turn its tile of rows into NaN.
    call["v"][:, :, [0, -1]] = math.nan
    middle = run(call | {"num_splits": num_splits})[0][:, :, 128:256]
    assert torch.equal(middle, clean[:, :, 128:256])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", ["vectors", "odd rows", "odd address", "keys outside"])
def test_a_bias_of_any_dtype_and_layout(dtype, layout):
    make = Maker(torch.float16, DEVICE)
    stored = make.randn(2, 4, 3, 168, std=3.0).to(dtype)
    bias = {
        "vectors": stored[..., :160],
        "odd rows": stored[..., :161].contiguous()[..., :160],
        "odd address": stored[..., 1:161],
        "keys outside": stored[..., :160].mT.contiguous().mT,
    }[layout]
    check(cache(make, 160, [157, 90], [3, 21], queries=3) | {"bias": bias})


def test_a_row_biased_throughout_by_the_lowest_float_is_an_average():
    call = Maker(torch.float32, DEVICE).qkv(1, 2, 1, 16, kv_length=300)
    bias = torch.full((300,), torch.finfo(torch.float32).min, device=DEVICE)
    out = ad.split_k(**call, bias=bias, num_splits=3, backend="triton")
    torch.testing.assert_close(out, call["v"].mean(2, keepdim=True))


@pytest.mark.parametrize("softcap", [1e-3, 0.7, 30.0, 1e15])
def test_the_cap_is_as_exact_as_fp32(softcap):
    """With one key to a head, the LSE is the capped score."""
    ratios = torch.logspace(-4, 1.5, 64, device=DEVICE)
    q = torch.cat([ratios, -ratios]).view(1, -1, 1, 1) * softcap
    one = torch.ones(1, 1, 1, 1, device=DEVICE)
    _, lse = run({"q": q, "k": one, "v": one, "softcap": softcap})
    exact = softcap * torch.tanh(q[..., 0].double() / softcap)
    torch.testing.assert_close(lse.double(), exact, rtol=8e-7, atol=0)


@pytest.mark.parametrize("heads", [2, pytest.param(128, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_absorbed_mla_with_values_inside_the_keys_or_apart(dtype, heads):
    make = Maker(dtype, DEVICE)
    call = cache(make, 80, [80, 37], heads=heads, kv_heads=1, head_size=576)
    # All three have the same shapes and strides, and so are one problem.
    for values in (call["k"][..., :512], call["v"][..., :512], call["k"][..., 64:]):
        check(call | {"v": values})
    call = quantized(call, 0.1, 0.3)
    check(call | {"v": call["k"][..., :512]})


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("size", "k_scale"), [(1e-36, 1e34), (1e-7, 1e5), (1e7, 1e-9), (3e37, 3e-37)]
)
def test_a_bf16_query_beyond_the_range_of_fp16(size, k_scale, queries):
    make = Maker(torch.bfloat16, DEVICE)
    call = quantized(cache(make, 500, [500, 300], queries=queries), 0.01, 0.01)
    call["q"] *= size
    check(call | {"k_scale": k_scale, "scale": 0.001 / (size * k_scale)})


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("outlier", [1e4, 1e9, 1e12, 1e25, 3e38])
def test_a_huge_channel_does_not_flush_the_rest_of_a_bf16_query(outlier, queries):
    call = cache(Maker(torch.bfloat16, DEVICE), 500, [500, 300], queries=queries)
    call["q"][:, 1, :, 5], call["k"][..., 5] = outlier, 0
    check(quantized(call, 0.5))


@pytest.mark.parametrize("v_scale", [1e35, [1e35, -2.0]])
def test_a_huge_v_scale_does_not_overflow_the_parts(either_schedule, v_scale):
    call = quantized(Maker(torch.float32, DEVICE).qkv(1, 2, 1, 16, kv_length=600))
    call["v"] = torch.full_like(call["v"], 448)
    factors = torch.tensor(v_scale, device=DEVICE)
    out, _ = run(call | {"v_scale": factors if factors.ndim else v_scale})
    torch.testing.assert_close(out, 448 * factors.view(-1, 1, 1).expand_as(out), rtol=1e-5, atol=0)


@pytest.mark.gpu
def test_small_weights_survive_in_fp16():
    """One key of value 0 has nearly all the weight, as an attention sink does."""
    call = Maker(torch.bfloat16, DEVICE).qkv(1, 2, 1, 64, kv_length=400)
    call["v"][:, :, 0] = 0
    bias = torch.zeros(400, device=DEVICE).index_fill(0, torch.tensor(0, device=DEVICE), 18)
    check(quantized(call) | {"bias": bias, "num_splits": 1})


@pytest.mark.gpu
@pytest.mark.parametrize("name", "kv")
def test_a_nan_among_the_real_keys_of_an_fp8_cache_shows(name):
    call = Maker(torch.bfloat16, DEVICE).qkv(2, 1, 1, 64, kv_length=200)
    call[name][1, 0, 77, 3] = math.nan
    out, _ = run(quantized(call))
    assert out[1].isnan().any() and not out[0].isnan().any()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_graph_follows_every_tensor_changed_in_place(either_schedule, fp8):
    def draw(lens, second):
        make = Maker(torch.bfloat16, DEVICE, second=second)
        return everything(make, lens, 2048, fp8=fp8, window=1100, heads=8, head_size=128)

    call = draw([3, 9, 0, 70], False)
    run(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(call)
    for fresh in (draw([2048, 0, 1500, 1], True), draw([600, 2047, 16, 1101], False)):
        for name, value in fresh.items():
            if isinstance(value, torch.Tensor):
                call[name].copy_(value)
        graph.replay()
        judge(fresh, results)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"k": (64, FP8), "v": (64, FP8)}, "converting an fp8 cache needs sm_89"),
        ({"k": (64, FP8), "v": (64, FP8), "k_scale": 1e60}, "range of float32"),
        ({"v": (513, torch.float16)}, "`v` has head size 513"),
        (dict.fromkeys("qkv", (320, torch.float32)), "`k` has head size 320"),
        ({"softcap": 1e30}, "`softcap` must be from"),
    ],
)
def test_reasons_to_decline(changes, reason):
    call = dict.fromkeys("qkv", (64, torch.float16)) | changes
    for name in "qkv":
        call[name] = torch.zeros(1, 1, 4, call[name][0], dtype=call[name][1])
    choice = ad.explain("split_k", **call, device="a100")
    assert choice.backend == "reference"
    assert reason in " ".join(str(choice).split())
