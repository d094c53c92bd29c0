"""The conformance suite must catch each deliberately wrong plugin, and pass textbook arithmetic."""

import dataclasses
import math

import pytest
import torch
from helpers import REFERENCE, backend, kernel

from attn_dispatch.ops import block_sparse
from attn_dispatch.testing import Cell, cells, run_cell


def with_args(op, change, direction="forward"):
    def run(problem, args, *buffers):
        REFERENCE[op, direction].run(problem, change(args), *buffers)

    return kernel(op, direction, run=run)


def followed_by(op, spoil, direction="forward"):
    def run(problem, args, *buffers):
        REFERENCE[op, direction].run(problem, args, *buffers)
        spoil(args, buffers[-1])

    return kernel(op, direction, run=run)


def skips_a_row(problem, args, result):
    scratch = result._replace(out=result.out.clone())
    REFERENCE["sliding_tile", "forward"].run(problem, args, scratch)
    result.out[:, :, :-1] = scratch.out[:, :, :-1]


WRONG = {
    "inverted mask": (
        with_args("block_sparse", lambda a: a._replace(block_mask=~a.block_mask)),
        "out",
    ),
    "dropped softcap": (with_args("floyd", lambda a: a._replace(softcap=None)), "out errs"),
    "dropped bias": (
        with_args("sliding_chunk_2d", lambda a: a._replace(rel_bias=None)),
        "out errs",
    ),
    "dropped causal": (with_args("split_k", lambda a: a._replace(causal=False)), "out errs"),
    "dropped dropout": (with_args("floyd", lambda a: a._replace(seed=None), "backward"), "grad_q"),
    "never causal, with no options": (
        dataclasses.replace(with_args("split_k", lambda a: a._replace(causal=False)), options=()),
        "out errs",
    ),
    "wrong order": (with_args("sliding_tile", lambda a: a._replace(order="raster")), "out errs"),
    "base-2 lse": (followed_by("split_k", lambda a, r: r.lse.div_(math.log(2))), "lse errs"),
    "output 1% off": (followed_by("floyd", lambda a, r: r.out.mul_(1.01)), "out errs"),
    "gradient 1% off": (
        followed_by("block_sparse", lambda a, g: g["k"].mul_(1.01), "backward"),
        "grad_k errs",
    ),
    "unwritten output": (kernel("sliding_tile", run=skips_a_row), "unwritten"),
    "modified input": (followed_by("split_k", lambda a, r: a.q.mul_(a.scale)), "`q` was modified"),
    "NaN from padding": (followed_by("split_k", lambda a, r: r.out.add_(0 * a.v.sum())), "is nan"),
    "gradient on padding": (
        followed_by("split_k", lambda a, g: g["v"].add_(1e-12), "backward"),
        "not exactly 0",
    ),
    "finite empty lse": (
        followed_by("block_sparse", lambda a, r: r.lse.clamp_(min=-1e30)),
        "not -inf",
    ),
    "not repeatable": (
        followed_by("floyd", lambda a, r: r.out.add_(1e-7 * torch.rand(r.out.shape))),
        "differs between runs",
    ),
    "crash": (followed_by("floyd", lambda a, r: 1 / 0), "ZeroDivisionError"),
}


@pytest.mark.parametrize(("wrong", "reason"), WRONG.values(), ids=WRONG)
def test_a_wrong_plugin_is_caught_even_by_the_quick_fp32_cells(wrong, reason):
    with backend("wrong", wrong):
        matrix = cells(backend="wrong", device="cpu", quick=True)
        outcomes = (run_cell(cell) for cell in matrix if cell.dtype == "float32")
        assert any(o.status == "failed" and reason in o.reason for o in outcomes)


def textbook(args):
    """Scores in fp32, with keys and values repeated over groups and their padding zeroed."""
    visible = block_sparse.visible(args, torch.arange(args.q.shape[2]))
    group, seen = args.q.shape[1] // args.k.shape[1], visible.any(2)[..., None]
    k, v = (torch.where(seen, t.repeat_interleave(group, 1), 0).float() for t in (args.k, args.v))
    return (args.q.float() @ k.mT * args.scale).masked_fill(~visible, -math.inf), k, v


def flash_forward(problem, args, result):
    scores, _, v = textbook(args)
    peak = scores.amax(-1, keepdim=True).clamp(min=-1e30)
    weights = torch.exp2((scores - peak) * math.log2(math.e))
    total = weights.sum(-1, keepdim=True)
    result.out.copy_(weights.to(problem.dtype).float() @ v / total.clamp(min=1))
    result.lse.copy_((peak + total.log())[..., 0])


def flash_backward(problem, args, result, upstream, grads):
    scores, k, v = textbook(args)
    weights, grad_out = (
        (scores - result.lse.clamp(min=-1e30)[..., None]).exp(),
        upstream.out.float(),
    )
    means = (result.out.float() * grad_out).sum(-1) - (0 if upstream.lse is None else upstream.lse)
    grad_scores = (weights * (grad_out @ v.mT - means[..., None])).to(problem.dtype).float()
    grads["q"].copy_(grad_scores @ k * args.scale)
    grad_k = grad_scores.mT @ args.q.float() * args.scale
    for name, grad in (("k", grad_k), ("v", weights.to(problem.dtype).float().mT @ grad_out)):
        grads[name].copy_(grad.unflatten(1, (args.k.shape[1], -1)).sum(2))


def test_textbook_flash_arithmetic_passes():
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    forward = kernel("block_sparse", run=flash_forward, dtypes=dtypes)
    with backend(
        "flash", forward, kernel("block_sparse", "backward", run=flash_backward, dtypes=dtypes)
    ):
        matrix = cells(backend="flash", device="cpu")
        outcomes = [run_cell(cell) for cell in matrix if cell.dtype != "float64"]
    assert {(outcome.status, outcome.reason) for outcome in outcomes} == {("passed", "")}


def only_when_deterministic(problem):
    if not problem.deterministic:
        yield "is for deterministic mode"


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("check", [None, only_when_deterministic])
def test_every_eligible_kernel_is_run(direction, check):
    def fill(args, buffers):
        (buffers.out if direction == "forward" else buffers["q"]).fill_(7)

    wrong = followed_by("split_k", fill, direction)
    wrong = dataclasses.replace(wrong, rank=5, name="second", check=check)
    with backend("two", kernel("split_k", direction, deterministic=False), wrong):
        matrix = [
            c for c in cells(backend="two", device="cpu", quick=True) if c.direction == direction
        ]
        outcomes = [run_cell(cell) for cell in matrix if cell.dtype == "float32"]
    assert {(o.status, o.reason.partition(":")[0]) for o in outcomes} == {
        ("failed", "two (second)")
    }


def test_a_lesser_pair_with_a_private_lse_is_run():
    wrong = followed_by("floyd", lambda args, grads: grads["q"].fill_(7), "backward")
    lesser = {"rank": 5, "private_lse": True, "name": "lesser"}
    pair = kernel(**lesser), dataclasses.replace(wrong, **lesser)
    with backend("two", kernel(), kernel(direction="backward"), *pair):
        outcome = run_cell(Cell("floyd", "plain", "two", "cpu", "float32", "backward"))
    assert (outcome.status, outcome.reason.partition(":")[0]) == ("failed", "two (lesser)")
