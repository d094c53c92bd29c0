"""Runs one job in this process: builds its inputs, checks the result, and times it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attn_dispatch
from attn_dispatch._contract.approximation import Quantization
from attn_dispatch.bench import host, timing, verify
from attn_dispatch.bench.peers import PEERS
from attn_dispatch.bench.peers.base import DeclinedError, Runner
from attn_dispatch.bench.plan import Job
from attn_dispatch.bench.results import AUTO, Row, Status
from attn_dispatch.bench.shapes import Inputs
from attn_dispatch.bench.workloads import (
    DENSE,
    HOST,
    HOST_GRAD,
    NO_OP,
    REPLAY,
    TRAIN_REPLAY,
    TRAINING,
)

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
    if mode in (*TRAINING, HOST_GRAD):
        inputs |= {name: t.detach().requires_grad_() for name, t in shape.leaves(inputs).items()}
    return inputs


def _runs_exactly(runner: Runner, op: str, call: Inputs, backend: str) -> bool:
    """Whether an approximate kernel hands this data to its backend's exact one, on the device."""
    exact: Any = call | {"allow_8bit": False, "backend": backend}
    if attn_dispatch.explain(op, **exact).forward is None:
        return False
    run: Any = attn_dispatch.call
    return torch.equal(runner.forward(), run(op, **exact))


def _with_stated_error(runner: Runner, op: str, call: Inputs) -> Runner:
    chosen = attn_dispatch.explain(op, **call).forward
    if not (chosen and chosen.kernel and chosen.kernel.permission):
        return runner
    if _runs_exactly(runner, op, call, chosen.backend):
        return runner
    # A rule that is a function needs all queries at once, which fit no card at these sizes.
    rule = chosen.kernel.error_rule
    stated = rule if isinstance(rule, Quantization) else None
    return replace(runner, approximate=True, error_rule=stated)


def make_runner(job: Job, mode: str, inputs: Inputs) -> Runner:
    """The contender, ready to run. Raises `DeclinedError` or `NoBackendError` if it will not."""
    op, shape = job.workload.op, job.workload.shape
    if job.contender == NO_OP:
        return Runner(partial(_NoOp.apply, *shape.leaves(inputs).values()))
    if peer := PEERS.get((op, job.contender)):
        if mode in TRAINING and peer.no_backward:
            raise DeclinedError(peer.no_backward)
        runner = peer.prepare(shape.spec.normalize(**inputs))
    else:
        backend = {} if job.contender == AUTO else {"backend": job.contender}
        call: Any = attn_dispatch.call
        runner = Runner(partial(call, op, **inputs, **backend))
        if inputs.get("allow_8bit"):
            runner = _with_stated_error(runner, op, inputs | backend)
    return replace(runner, forward=timing.captured(runner.forward)) if mode == REPLAY else runner


def _training(job: Job, inputs: Inputs, runner: Runner) -> Callable[[], tuple[Tensor, ...]]:
    leaves = runner.leaves or list(job.workload.shape.leaves(inputs).values())
    upstream = job.workload.shape.upstream(job.device, leaves[0])

    def train() -> tuple[Tensor, ...]:
        out = runner.forward()
        # An autograd graph that lived on would tie the leaves to this step's stream.
        return out.detach(), *torch.autograd.grad(out, leaves, upstream)

    return train


def _step(job: Job, mode: str, inputs: Inputs, runner: Runner) -> timing.Step:
    if mode not in TRAINING:
        return runner.forward
    train = _training(job, inputs, runner)
    if mode != TRAIN_REPLAY:
        return train
    replay = timing.captured(train)
    if not inputs.get("dropout_p"):
        verify.check_replay(replay(), train())
    return replay


def _peak_bytes(job: Job, mode: str, inputs: Inputs, runner: Runner) -> int:
    """Of an eager step: a graph allocates when it is captured, not when it is replayed."""
    if mode in TRAINING:
        return timing.peak_bytes(_training(job, inputs, runner), job.device)
    eager = make_runner(job, "", inputs) if mode == REPLAY else runner
    return timing.peak_bytes(eager.forward, job.device)


def _automatic_choice(op: str, inputs: Inputs) -> str:
    """One backend's name, or "forward+backward" if the two directions differ."""
    choice = attn_dispatch.explain(op, **inputs)
    return "+".join(dict.fromkeys(filter(None, (choice.backend, choice.backward_backend))))


def _checked(job: Job, row: Row, inputs: Inputs) -> tuple[Row, Runner | None]:
    """The row with its error, and the contender, unless another row holds its measurement."""
    if job.contender == AUTO:
        row = replace(row, chose=_automatic_choice(row.op, inputs) or None)
        if row.chose in job.timed_backends:
            return row, None
    runner = make_runner(job, row.mode, inputs)
    if job.contender != NO_OP:
        error = verify.check(job.workload.shape, inputs, runner, gradients=row.mode in TRAINING)
        approximate = runner.approximate if inputs.get("allow_8bit") else None
        row = replace(row, error=error, approximate=approximate)
    return row, runner


def _with_work(job: Job, row: Row, inputs: Inputs) -> Row:
    spec = job.workload.shape.spec
    assert spec.flops and spec.bytes
    args = spec.normalize(**inputs)
    flops, moved = spec.flops(args), spec.bytes(args)
    if row.mode in TRAINING:
        flops, moved = int(TRAIN_FLOPS * flops), TRAIN_BYTES * moved
    return row if job.contender == NO_OP else replace(row, flops=flops, moved_bytes=moved)


def _measure(job: Job, mode: str, seconds: float | None) -> Iterator[Row]:
    inputs = make_inputs(job, mode)
    row, runner = _checked(job, blank_row(job, mode), inputs)
    if runner is None:
        yield row
        return
    if mode in (HOST, HOST_GRAD):
        yield from host.measure(row, inputs, runner.forward, seconds or 0)
        return
    row = _with_work(job, row, inputs)
    if seconds is not None:
        step, peak = _step(job, mode, inputs, runner), _peak_bytes(job, mode, inputs, runner)
        ms, repeats = timing.median_ms(step, job.device, seconds)
        row = replace(row, ms=ms, repeats=repeats, peak_bytes=peak)
    yield row


def _entrant(job: Job, mode: str, inputs: Inputs, timed: bool) -> tuple[Row, timing.Step | None]:
    """One of several contenders: its row so far, and what there is to time."""
    # A dense step can take a second, so it is run no more often than it must be.
    dense, row = job.contender in DENSE, blank_row(job, mode)
    if dense and not timed:
        return row, None
    if dense:
        inputs = inputs | {"window": inputs["canvas"]}  # The same function, for check and count.
    row, runner = _checked(job, row, inputs)
    if runner is None or not timed:
        return row, None
    row, step = _with_work(job, row, inputs), _step(job, mode, inputs, runner)
    return row if dense else replace(row, peak_bytes=_peak_bytes(job, mode, inputs, runner)), step


def _measure_in_turns(job: Job, mode: str, seconds: float | None) -> Iterator[Row]:
    inputs = make_inputs(job, mode)
    rows: dict[str, Row] = {}
    steps: dict[str, timing.Step] = {}
    for name in job.contenders:
        own = replace(job, contender=name, companions=())
        try:
            rows[name], step = _entrant(own, mode, inputs, seconds is not None)
        except Exception as error:
            rows[name], step = _without_figure(own, mode, error), None
        if step is not None:
            steps[name] = step
    if steps and seconds is not None:
        medians = timing.medians_in_turns(list(steps.values()), job.device, seconds)
        for name, (ms, repeats) in zip(steps, medians, strict=True):
            rows[name] = replace(rows[name], ms=ms, repeats=repeats)
    yield from rows.values()


def _status(error: Exception) -> Status:
    if isinstance(error, DeclinedError | attn_dispatch.NoBackendError):
        return "declined"
    return "missing" if isinstance(error, ModuleNotFoundError) else "failed"


def blank_row(job: Job, mode: str) -> Row:
    return Row(job.workload.op, job.workload.name, mode, job.contender)


def _without_figure(job: Job, mode: str, error: Exception) -> Row:
    status = _status(error)
    text = f"{type(error).__name__}: {error}" if status == "failed" else str(error)
    if isinstance(error, attn_dispatch.NoBackendError):
        # The other backends say only that they were not asked for.
        own = re.findall(rf"^ +\w+ {re.escape(job.contender)}\b.*?: declined: (.*)", text, re.M)
        text = "; ".join(dict.fromkeys(own)) or text
    reason = " ".join(text.split())[:LONGEST_REASON]
    return replace(blank_row(job, mode), status=status, reason=reason)


def measure(job: Job, mode: str, seconds: float | None) -> list[Row]:
    """The rows of `job` in one mode, each timed for about `seconds`, or only checked if None.

    A contender that cannot run, or gives a wrong result, gets a row that says why.
    """
    try:
        return list((_measure_in_turns if job.workload.in_turns else _measure)(job, mode, seconds))
    except Exception as error:
        return [_without_figure(replace(job, contender=n), mode, error) for n in job.contenders]
