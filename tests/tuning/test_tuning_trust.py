"""Kernels are checked against each other before their times count."""

import dataclasses
import math

import pytest
import torch
from eight_bits import Emulation
from helpers import backend, kernel, sample

import attn_dispatch as ad
from attn_dispatch._contract.approximation import ErrorBounds, Quantization
from attn_dispatch._runtime.tuning import agreement, trial
from attn_dispatch_reference import split_k as reference_split_k

pytestmark = pytest.mark.filterwarnings("error::attn_dispatch.BackendWarning")


def tuned(op, *args, **kwargs):
    with ad.tune():
        ad.call(op, *args, **kwargs)
    return ad.explain(op, *args, **kwargs)


def raising(error):
    def run(*call):
        raise error

    return run


FAULTS = {
    "the output differs": lambda p, a, result: result.out.mul_(1.01),
    "the LSE differs": lambda p, a, result: result.lse.div_(math.log(2)),
    "the output is NaN": lambda p, a, result: result.out[0, 1, 1, 3].fill_(math.nan),
    "it raised ValueError: no": raising(ValueError("no")),
    "it ran out of memory": raising(torch.OutOfMemoryError()),
}


@pytest.mark.parametrize("rank", [10, 30])
@pytest.mark.parametrize("report", FAULTS)
def test_a_faulty_kernel_is_reported_and_loses_even_as_the_default(field, qkv, report, rank):
    field.add("sound", 20.0, rank=20)
    field.add("faulty", 1.0, after=FAULTS[report], rank=rank)
    with pytest.warns(ad.BackendWarning, match=f"forward on faulty: not trusted: .*{report}"):
        choice = tuned("split_k", *qkv())
    assert choice.backend == "sound" and report in str(choice)


def test_a_kernel_that_writes_nothing_is_found(qkv):
    idle = kernel("split_k", run=lambda *call: None, rank=-1)
    with backend("idle", idle), pytest.warns(ad.BackendWarning, match="NaN"):
        assert tuned("split_k", *qkv()).backend == "reference"


@pytest.mark.parametrize("name", "qkv")
def test_one_wrong_row_of_a_16_bit_gradient_is_found(field, qkv, name, monkeypatch):
    monkeypatch.setattr(agreement, "_ELEMENTS_AT_ONCE", 1000)
    field.add("faulty", None, 1.0, after=lambda *call: call[-1][name][0, 1, 100].neg_())
    with pytest.warns(ad.BackendWarning, match=f"the gradient of `{name}` differs"):
        inputs = qkv(200, True, queries=200, dtype=torch.bfloat16)
        choice = tuned("split_k", *inputs, causal=False)
    assert choice.backward_backend == "reference"


def test_a_kernel_that_fails_only_while_it_is_timed_is_not_trusted(field, qkv):
    field.add("tiring", 1.0, after=lambda *call: 1 / max(0, 3 - len(field.log)))
    with pytest.warns(ad.BackendWarning, match="ZeroDivisionError"):
        assert tuned("split_k", *qkv()).backend == "reference"


@pytest.mark.parametrize("runs", [1, 3], ids=["checked", "timed"])
@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_ctrl_c_or_a_signal_handlers_exit_ends_the_block_and_blames_no_kernel(
    field, qkv, stop, runs
):
    def interrupted(*call):
        if len(field.log) == runs:
            raise stop

    field.add("stopped", 1.0, after=interrupted, rank=-1)
    with pytest.raises(stop):
        tuned("split_k", *qkv())
    assert field.ran(ad.split_k, *qkv()) == []
    assert "tuning" not in str(ad.explain("split_k", *qkv()))


@pytest.mark.parametrize("limit", ["_MOST_FALLBACK_FLOPS", "_MOST_FALLBACK_ELEMENTS"])
def test_on_a_large_call_the_fallback_is_skipped_and_the_majority_judges(
    field, qkv, monkeypatch, limit
):
    monkeypatch.setattr(trial, limit, 10)
    field.costs["reference"] = lambda: pytest.fail("it ran")
    field.add("faulty", 1.0, after=FAULTS["the output differs"], rank=30)
    field.add("old", 20.0, rank=20)
    field.add("new", 10.0)
    with pytest.warns(ad.BackendWarning, match="faulty: not trusted: against old"):
        choice = tuned("split_k", *qkv(grad=True))
    assert (choice.backend, choice.backward_backend) == ("new", "reference")
    assert "forward reference: eligible; not timed: the call is too large" in str(choice)


def test_a_fallback_that_runs_out_of_memory_is_skipped_in_silence(field, qkv, monkeypatch):
    monkeypatch.setattr(reference_split_k, "working_dtype", raising(torch.OutOfMemoryError()))
    light = kernel("split_k", run=lambda problem, args, result: [t.zero_() for t in result[:2]])
    with backend("light", light):
        choice = tuned("split_k", *qkv())
    assert "reference: eligible; not timed: it ran out of memory" in str(choice)


def test_a_passing_shortage_of_memory_leaves_no_entry(field, qkv, monkeypatch):
    def short_at_first(*call):
        if len(field.log) == 1:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(trial, "_MOST_FALLBACK_FLOPS", 10)
    field.add("only", 1.0, after=short_at_first)
    with pytest.warns(ad.BackendWarning, match="not tuned: .* out of memory"):
        assert tuned("split_k", *qkv()).forward.timing is None
    assert tuned("split_k", *qkv()).forward.ms == 1


def test_data_with_nan_decides_nothing_and_is_not_tried_for_ever(rivals, qkv):
    q, k, v = qkv()
    with ad.tune(), pytest.warns(ad.BackendWarning, match="every kernel gives NaN") as warned:
        for _ in range(5):
            assert rivals.ran(ad.split_k, q * math.nan, k, v)[-1] == "old forward"
    assert len(warned) == 3
    assert tuned("split_k", q, k, v).backend == "new"


def test_a_kernel_that_hides_the_datas_nan_does_not_become_the_judge(field, qkv):
    field.add("sound", 20.0, rank=20)
    field.add("saturating", 1.0, after=lambda p, a, r: [t.nan_to_num_() for t in r[:2]])
    q, k, v = qkv()
    q[0, 0, 0, 0] = math.nan
    with pytest.warns(ad.BackendWarning, match="not tuned: .*NaN"):
        assert tuned("split_k", q, k, v).backend == "sound"


def test_gradients_that_cancel_and_rows_out_of_range_raise_no_alarm(field, qkv):
    field.add("rounding", None, 1.0, after=lambda *call: call[-1]["q"].add_(1e-7))
    assert tuned("split_k", *qkv(1, True, queries=1)).backward_backend == "rounding"
    field.add("lossy", 1.0, after=lambda p, a, result: result.out[:, :, 0].mul_(2))
    bias = torch.tensor([[-1e9], [0.0]])
    assert tuned("split_k", *qkv(), bias=bias).backend == "lossy"


def rounding_backward(problem, args, result, upstream, grads):
    """As fast kernels do it: from the rounded output, and with rounded gradients of the scores."""
    q, k, v, out, grad_out = (t.float() for t in (*args[:3], result.out, upstream.out))
    weights = (q @ k.mT * args.scale - result.lse[..., None]).exp()
    grad_scores = weights * (grad_out @ v.mT - (grad_out * out).sum(-1, keepdim=True))
    grad_scores = grad_scores.to(args.q.dtype).float() * args.scale
    grads["q"].copy_(grad_scores @ k)
    grads["k"].copy_(grad_scores.mT @ q)
    grads["v"].copy_(weights.mT @ grad_out)


def channels(first, others):
    return torch.tensor([first] * 2 + [others] * 62)


UNEVEN = {
    "offsets": lambda q, k, v: (q / 10, k + 5, v + 5),
    "a bias in the keys": lambda q, k, v: (q * channels(0.02, 1), k + channels(200, 0), v),
    "large channels": lambda q, k, v: (q / channels(30, 1), k * channels(30, 1), v),
}


@pytest.mark.parametrize("data", UNEVEN)
def test_roundings_that_uneven_data_magnifies_raise_no_alarm(field, data):
    normal = torch.randn(3, 1, 2, 256, 64, generator=torch.Generator().manual_seed(0))
    q, k, v = (tensor.bfloat16() for tensor in UNEVEN[data](*normal))
    mask = torch.ones(2, 4, 4, dtype=torch.bool)
    backward = kernel("block_sparse", "backward", run=rounding_backward)
    with backend("fast", Emulation().kernel("block_sparse"), backward):
        assert tuned("block_sparse", q, k, v, mask, allow_8bit=True).backend == "fast"
        assert tuned("block_sparse", q.requires_grad_(), k, v, mask).backward_backend == "fast"


@pytest.mark.parametrize("case", ["padded_batch", "bias"])
def test_statistics_padding_and_biases_are_compared(field, case):
    field.add("twin", 1.0, 1.0, "floyd")
    choice = tuned("floyd", **sample("floyd", case, grad=True), return_stats=True)
    assert (choice.backend, choice.backward_backend) == ("twin", "twin")


FP8 = torch.float8_e4m3fn
RULES = [
    Quantization(queries_and_keys=torch.int8, weights=FP8, values=FP8),
    lambda args: ErrorBounds(args.v.abs().max() / 50, args.v.new_zeros(())),
]


@pytest.mark.parametrize("rule", RULES, ids=["formats", "function"])
def test_an_approximate_kernel_is_held_to_its_stated_error_and_needs_its_permission(field, rule):
    factor, call = [1.05], sample("block_sparse")
    fields = {"permission": "allow_8bit", "error_rule": rule}
    field.add("rough", 1.0, None, "block_sparse", lambda p, a, r: r.out.mul_(*factor), **fields)
    assert tuned("block_sparse", **call, allow_8bit=True).backend == "rough"
    assert str(ad.explain("block_sparse", **call)).endswith("no entry")
    assert tuned("block_sparse", **call).backend == "reference"
    ad.load_tuning(None)
    factor[0] = -3.0
    with pytest.warns(ad.BackendWarning, match="rough: not trusted"):
        assert tuned("block_sparse", **call, allow_8bit=True).backend == "reference"


def test_kernels_do_not_share_a_memo(qkv):
    def owner(name):
        def run(problem, *call):
            assert problem.memo.setdefault("launch", name) == name
            kernel("split_k").run(problem, *call)

        return dataclasses.replace(kernel("split_k"), run=run, name=name)

    with backend("pair", owner("a"), owner("b")):
        assert all(v.ms for v in tuned("split_k", *qkv()).verdicts if not v.reasons)
