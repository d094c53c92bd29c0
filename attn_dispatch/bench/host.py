"""What a cached call costs the host, beside its kernel function called directly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from attn_dispatch._runtime import binding
from attn_dispatch._runtime.planning import find_plan
from attn_dispatch._select import override
from attn_dispatch.bench.results import Row
from attn_dispatch.bench.shapes import Inputs
from attn_dispatch.bench.timing import Step, collector_paused
from attn_dispatch.bench.workloads import BARE_KERNEL, KERNEL_WITH_OUTPUTS
from attn_dispatch.plugin import Result

# Few enough that the device's launch queue never fills.
CALLS_PER_SAMPLE = 20
FEWEST_SAMPLES = 15


def _kernel_steps(op: str, inputs: Inputs) -> dict[str, Step]:
    call = binding.prepare(op, (), inputs)
    plan = find_plan(call, override.conditions())
    kernel, problem, args = (
        plan.forward_step.run,
        plan.problem,
        plan.args(tuple(call.named.values())),
    )
    with torch.no_grad():
        result = plan.forward(args)
    like_out, like_lse = result.out, result.lse

    def with_outputs() -> None:
        kernel(problem, args, Result(torch.empty_like(like_out), torch.empty_like(like_lse)))

    return {KERNEL_WITH_OUTPUTS: with_outputs, BARE_KERNEL: lambda: kernel(problem, args, result)}


def measure(row: Row, inputs: Inputs, call: Step, seconds: float) -> Iterator[Row]:
    """Rows for `call` and for the two yardsticks. They take turns, so that drift cancels."""
    steps = {row.contender: call, **_kernel_steps(row.op, inputs)}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    until = time.perf_counter() + len(steps) * seconds
    with collector_paused():
        while time.perf_counter() < until or len(samples[BARE_KERNEL]) < FEWEST_SAMPLES:
            for name, step in steps.items():
                # The core runs kernels with autograd off.
                with torch.set_grad_enabled(step is call):
                    start = time.perf_counter()
                    for _ in range(CALLS_PER_SAMPLE):
                        step()
                    samples[name].append((time.perf_counter() - start) * 1e3 / CALLS_PER_SAMPLE)
                if inputs["q"].is_cuda:
                    torch.cuda.synchronize()
    for name, times in samples.items():
        own = row if name == row.contender else Row(row.op, row.workload, row.mode, name)
        yield replace(own, ms=statistics.median(times), repeats=len(times) * CALLS_PER_SAMPLE)
