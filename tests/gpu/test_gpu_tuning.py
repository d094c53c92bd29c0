"""Tuning on real kernels: eager, compiled, replayed and captured."""

import contextlib

import pytest
import torch
from gpu_calls import CASES, assert_same, step
from helpers import OPS, backend, kernel, sample

import attn_dispatch as ad
from attn_dispatch import cli
from attn_dispatch._runtime.tuning.trial import Trial

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:.*not (trusted|tuned):attn_dispatch.BackendWarning"),
    pytest.mark.filterwarnings("ignore:.*runs on the slow:attn_dispatch.BackendWarning"),
]


@pytest.fixture(autouse=True)
def _no_table():
    torch.compiler.reset()
    yield
    ad.load_tuning(None)


def gpu_call(op, **options):
    return sample(op, CASES[op], torch.float16, grad=True, device="cuda") | options


@contextlib.contextmanager
def slow_default():
    """A forward of split_k that outranks the others, and counts its runs and replays."""
    runs = torch.zeros((), device="cuda")

    def run(*call):
        runs.add_(1)
        torch.cuda._sleep(20_000_000)
        kernel("split_k").run(*call)

    with backend("slow", kernel("split_k", run=run, rank=1000)):
        yield runs


@pytest.mark.parametrize("op", OPS)
def test_every_eligible_kernel_agrees_and_is_timed(op):
    call = gpu_call(op)
    wanted = step(op, call)
    with ad.tune():
        assert_same(step(op, call), wanted)
    verdicts = [verdict for verdict in ad.explain(op, **call).verdicts if not verdict.reasons]
    assert len(verdicts) > 2 and all(verdict.ms > 0 for verdict in verdicts)


@pytest.mark.parametrize("train", [True, False], ids=["train", "allow_8bit"])
def test_offsets_in_keys_and_values_raise_no_alarm(train):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 4, 2048, 128, device="cuda", dtype=torch.bfloat16)
    mask = torch.rand(4, 32, 32, device="cuda") < 0.5
    for data in ((q, k + 5, v), (q / 10, k + 5, v + 5), (q * 3, k * 3, v)):
        call = (*(tensor.detach().requires_grad_(train) for tensor in data), mask)
        ad.load_tuning(None)
        with ad.tune():
            ad.block_sparse(*call, allow_8bit=True)
        verdicts = ad.explain("block_sparse", *call, allow_8bit=True).verdicts
        assert all(verdict.ms > 0 for verdict in verdicts if not verdict.reasons)


def test_dropout_draws_as_it_does_without_tuning():
    call, states = gpu_call("floyd", dropout_p=0.5), []
    for block in (ad.tune(), contextlib.nullcontext()):
        torch.manual_seed(0)
        with block:
            states.append((*step("floyd", call), torch.cuda.get_rng_state()))
    assert_same(*states)


def test_tuning_keeps_no_memory_and_skips_the_fallback_on_a_large_call():
    q = torch.randn(1, 16, 16384, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mask = torch.rand(16, 256, 256, device="cuda") < 0.2
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # cuBLAS keeps a workspace.
    before = torch.cuda.memory_allocated()
    with ad.tune():
        ad.block_sparse(q, q, q, mask)
    assert torch.cuda.memory_allocated() - before < 2**20
    assert "reference: eligible; not timed" in str(ad.explain("block_sparse", q, q, q, mask))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code_is_tuned_and_follows_the_table(mode, tmp_path, monkeypatch):
    def layer(op, **call):
        return ad.call(op, **call | {"q": call["q"] * 2}) * 0.5

    def outside_graph_pools(trial, host_time):
        address = torch.empty(1 << 20, device="cuda").data_ptr()
        segments = torch.cuda.memory_snapshot()
        (own,) = (s for s in segments if 0 <= address - s["address"] < s["total_size"])
        trials.append(own["segment_pool_id"])
        return run(trial, host_time)

    def slow_runs_in_a_replay():
        for _ in range(4):
            runs.zero_()
            torch.compiler.cudagraph_mark_step_begin()
            assert_same([t.clone() for t in step("split_k", call, compiled)], wanted)
        return int(runs)

    run, trials, call = Trial.run, [], gpu_call("split_k")
    monkeypatch.setattr(Trial, "run", outside_graph_pools)
    compiled, wanted = torch.compile(layer, fullgraph=True, mode=mode), step("split_k", call, layer)
    with slow_default() as runs:
        assert slow_runs_in_a_replay() == 1
        with ad.tune(tmp_path / "t.json"):
            assert slow_runs_in_a_replay() == 0
        assert slow_runs_in_a_replay() == 0
        ad.load_tuning(None)
        assert slow_runs_in_a_replay() == 1
        ad.load_tuning(tmp_path / "t.json")
        assert slow_runs_in_a_replay() == 0
    assert trials == [(0, 0)]


def test_a_capture_is_never_timed_and_uses_the_table():
    def slow_runs_in_a_replay():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = ad.split_k(**call)
        runs.zero_()
        graph.replay()
        assert_same(out, wanted)
        return int(runs)

    call = gpu_call("split_k")
    with torch.no_grad(), slow_default() as runs:
        wanted = ad.split_k(**call)
        with ad.tune():
            assert slow_runs_in_a_replay() == 1
            ad.split_k(**call)
            assert slow_runs_in_a_replay() == 0


def test_a_kernel_that_truly_runs_out_of_memory_is_passed_over():
    greedy = kernel("split_k", run=lambda *call: torch.empty(1 << 40, device="cuda"), rank=1000)
    with backend("greedy", greedy), ad.tune(), pytest.warns(ad.BackendWarning, match="of memory"):
        assert ad.split_k(**gpu_call("split_k")).isfinite().all()


def test_the_commands_entry_serves_a_models_call(tmp_path, capsys):
    words = "tune split_k q=4x8x1x64 k=4x2x1000x64 kv_lens=[9,70,500,1000] -o"
    with pytest.raises(SystemExit) as stop:
        cli.main([*words.split(), str(tmp_path / "t.json")])
    assert not stop.value.code and "chosen" in capsys.readouterr().out
    ad.load_tuning(tmp_path / "t.json")
    q, k = (torch.empty(4, *s, 64, device="cuda").bfloat16() for s in ((1, 8), (900, 2)))
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    assert ad.explain("split_k", q, k, k, kv_lens=[1, 2, 3, 4]).forward.ms > 0
