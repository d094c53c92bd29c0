"""What the FLOP counter, the profiler and the log see."""

import contextlib
import logging

import pytest
import torch
from helpers import OPS, backend, kernel, leaves, python, sample
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._select import registry

CASES = {
    "floyd": "plain",
    "block_sparse": "variable_sizes",
    "sliding_tile": "text",
    "sliding_chunk_2d": "globals",
    "split_k": "paged",
}


def counted(action):
    with FlopCounterMode(display=False) as counter:
        returned = action()
    return counter.get_total_flops(), returned


def by_counting_pairs(op, call):
    with torch.no_grad():
        args = kernel_args(op, call)
    rows = torch.arange(args.q.shape[2:-1].numel())
    pairs = registry.op_spec(op).visible(args, rows).expand(*args.q.shape[:2], -1, -1).sum()
    return (8 if op == "floyd" else 4) * args.q.shape[-1] * int(pairs)


@pytest.mark.parametrize("op", OPS)
def test_useful_flops_are_counted_in_both_directions(op):
    call = sample(op, CASES[op], grad=True)
    useful = by_counting_pairs(op, call)
    forward, out = counted(lambda: ad.call(op, **call))
    assert forward == useful > 0
    for result in (out, ad.call(op, **call)):  # The second was made with no counter on.
        assert counted(result.sum().backward)[0] == useful * 5 // 2
    with torch.inference_mode():
        assert counted(lambda: ad.call(op, **call))[0] == useful


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_without_data_every_mask_and_length_counts_as_full(op, kind):
    call = sample(op, CASES[op])
    full = {
        n: v
        for n, v in call.items()
        if n not in ("kv_lens", "kv_starts", "text_len", "kv_block_sizes")
    }
    for name, value in (("block_mask", True), ("page_table", 0)):
        if name in full:
            full[name] = torch.full_like(full[name], value)
    mode = FakeTensorMode() if kind == "fake" else contextlib.nullcontext()
    hollow = tree_map_only(torch.Tensor, getattr(mode, "from_tensor", lambda t: t.to("meta")), call)
    with mode:
        flops, _ = counted(lambda: ad.call(op, **hollow))
    assert flops == by_counting_pairs(op, full)


@pytest.mark.parametrize("first", ["attn_dispatch", "torch.utils.flop_counter"])
def test_the_counter_may_be_imported_before_or_after_us(first):
    code = f"""
import torch, {first}, attn_dispatch as ad
from torch.utils.flop_counter import FlopCounterMode
q = torch.ones(1, 1, 2, 4)
with FlopCounterMode(display=False) as counter:
    ad.split_k(q, q, q)
print(counter.get_total_flops())
"""
    result = python("-c", code)
    assert result.stdout == "48\n", result.stderr


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_profiler_sees_the_op_the_direction_and_the_kernel(compiled):
    call = sample("floyd", grad=True)
    run = lambda: ad.floyd(**call)  # noqa: E731
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    with backend("acme", kernel(name="quick")):
        run().sum().backward()
        with torch.profiler.profile() as profile:
            torch.autograd.grad(run().sum(), leaves(call))
            with torch.inference_mode():
                run()
    events = [event for event in profile.events() if event.name.startswith("attn_dispatch::floyd")]
    forward = "attn_dispatch::floyd forward on acme (quick)"
    assert [e.name for e in events] == [
        forward,
        "attn_dispatch::floyd backward on reference",
        forward,
    ]
    assert all(event.cpu_children for event in events)


def test_each_new_choice_is_logged_once(caplog, fresh_warnings):
    call = sample("split_k", grad=True)
    with caplog.at_level(logging.DEBUG, "attn_dispatch"):
        for _ in range(2):
            ad.split_k(**call)
            with backend("acme", kernel("split_k")), torch.no_grad():
                ad.split_k(**call, causal=False)
    assert {(r.name, r.levelname) for r in caplog.records} == {("attn_dispatch", "DEBUG")}
    first, second = caplog.messages
    assert first.startswith("split_k on cpu")
    assert first.endswith("; forward on reference, backward on reference")
    assert second.endswith(f"shape {list(call['q'].shape)}, causal; forward on acme")
