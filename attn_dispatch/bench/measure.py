"""Runs one job in this process: builds its inputs, checks the result, and times it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attn_dispatch
from attn_dispatch.bench import host, timing, verify
from attn_dispatch.bench.peers import PEERS
from attn_dispatch.bench.peers.base import DeclinedError, Runner
from attn_dispatch.bench.plan import Job
from attn_dispatch.bench.results import AUTO, Row, Status
from attn_dispatch.bench.shapes import Draw, Inputs
from attn_dispatch.bench.workloads import HOST, HOST_GRAD, NO_OP, REPLAY, TRAIN

# A backward counts 2.5 forwards. It reads what the forward read and wrote, and writes as much.
TRAIN_FLOPS = 3.5
TRAIN_BYTES = 3
LONGEST_REASON = 300


class _NoOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(tensors[0])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors)


def make_inputs(job: Job, mode: str) -> Inputs:
    shape = job.workload.shape
    inputs = shape.inputs(job.device)
    if mode in (TRAIN, HOST_GRAD):
        inputs |= {name: t.detach().requires_grad_() for name, t in shape.leaves(inputs).items()}
    return inputs


def make_runner(job: Job, mode: str, inputs: Inputs) -> Runner:
    """The contender, ready to run. Raises `DeclinedError` or `NoBackendError` if it will not."""
    op, shape = job.workload.op, job.workload.shape
    if job.contender == NO_OP:
        return Runner(partial(_NoOp.apply, *shape.leaves(inputs).values()))
    if peer := PEERS.get((op, job.contender)):
        if mode == TRAIN and peer.no_backward:
            raise DeclinedError(peer.no_backward)
        runner = peer.prepare(shape.spec.normalize(**inputs))
    else:
        backend = {} if job.contender == AUTO else {"backend": job.contender}
        call: Any = attn_dispatch.call
        runner = Runner(partial(call, op, **inputs, **backend))
    return Runner(timing.captured(runner.forward)) if mode == REPLAY else runner


def _step(job: Job, mode: str, inputs: Inputs, runner: Runner) -> timing.Step:
    if mode != TRAIN:
        return runner.forward
    leaves = runner.leaves or list(job.workload.shape.leaves(inputs).values())
    upstream = Draw(job.device, leaves[0].dtype, seed=1).normal(*leaves[0].shape)

    def train() -> object:
        out = runner.forward()
        return out, torch.autograd.grad(out, leaves, upstream)

    return train


def _automatic_choice(op: str, inputs: Inputs) -> str:
    """One backend's name, or "forward+backward" if the two directions differ."""
    choice = attn_dispatch.explain(op, **inputs)
    return "+".join(dict.fromkeys(filter(None, (choice.backend, choice.backward_backend))))


def _measure(job: Job, row: Row, seconds: float | None) -> Iterator[Row]:
    shape, mode, inputs = job.workload.shape, row.mode, make_inputs(job, row.mode)
    if job.contender == AUTO:
        row = replace(row, chose=_automatic_choice(row.op, inputs) or None)
        if row.chose in job.timed_backends:
            yield row
            return
    runner = make_runner(job, mode, inputs)
    if job.contender != NO_OP:
        row = replace(row, error=verify.check(shape, inputs, runner, gradients=mode == TRAIN))
    if mode in (HOST, HOST_GRAD):
        yield from host.measure(row, inputs, runner.forward, seconds or 0)
        return
    args = shape.spec.normalize(**inputs)
    assert shape.spec.flops and shape.spec.bytes
    flops, moved = shape.spec.flops(args), shape.spec.bytes(args)
    if mode == TRAIN:
        flops, moved = int(TRAIN_FLOPS * flops), TRAIN_BYTES * moved
    if job.contender != NO_OP:
        row = replace(row, flops=flops, moved_bytes=moved)
    if seconds is not None:
        step = _step(job, mode, inputs, runner)
        # A graph allocates when it is captured, not when it is replayed.
        eager = make_runner(job, "", inputs).forward if mode == REPLAY else step
        peak = timing.peak_bytes(eager, job.device)
        ms, repeats = timing.median_ms(step, job.device, seconds)
        row = replace(row, ms=ms, repeats=repeats, peak_bytes=peak)
    yield row


def _status(error: Exception) -> Status:
    if isinstance(error, DeclinedError | attn_dispatch.NoBackendError):
        return "declined"
    return "missing" if isinstance(error, ModuleNotFoundError) else "failed"


def blank_row(job: Job, mode: str) -> Row:
    return Row(job.workload.op, job.workload.name, mode, job.contender)


def measure(job: Job, mode: str, seconds: float | None) -> list[Row]:
    """The rows of `job` in one mode, each timed for about `seconds`, or only checked if None.

    A contender that cannot run, or gives a wrong result, gets a row that says why.
    """
    row = blank_row(job, mode)
    try:
        return list(_measure(job, row, seconds))
    except Exception as error:
        status = _status(error)
        text = f"{type(error).__name__}: {error}" if status == "failed" else str(error)
        return [replace(row, status=status, reason=" ".join(text.split())[:LONGEST_REASON])]
