"""The performance bars, as data, and the verdict that a set of results gives on each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from attn_dispatch.bench import workloads as wl
from attn_dispatch.bench.results import AUTO, Results, Row
from attn_dispatch.bench.workloads import FORWARD, HOST, HOST_GRAD, REPLAY, TRAIN, TRAIN_REPLAY

Measure = Literal["speed", "time", "memory", "added", "rate", "relative rate"]
"""speed: the rival's time over ours. time, memory: ours over the rival's. added: our time less
the rival's, in microseconds. rate: our TFLOP/s. relative rate: ours over the rival's."""
HIGHER_IS_BETTER = ("speed", "rate", "relative rate")

# A training step this close to that of an op that does nothing is bound by the host.
NO_OP_MARGIN = 1.3
# "About ten times" the cost for ten times the tokens. A larger grid has less border, so its
# useful work alone grows by up to 10.9.
TENFOLD = 12.0
# "Time follows the window": beside a cache that holds nothing else.
WINDOW_MARGIN = 1.15
SWEEP_SPEED = 1.15


@dataclass(frozen=True)
class Bar:
    op: str
    workload: str
    mode: str
    subject: str
    measure: Measure
    limit: float
    rivals: tuple[str, ...] = ()
    """Contenders on the same workload, of which the fastest counts."""
    baseline: str = ""
    """Or another workload, on which the subject is its own rival."""
    aim: bool = False
    """Hoped for, not required."""


@dataclass(frozen=True)
class Verdict:
    bar: Bar
    value: float | None = None
    holds: bool | None = None
    """None when a row that it needs is absent."""
    rival: str = ""
    note: str = ""


def _floyd() -> Iterator[Bar]:
    speeds = {
        "npu-shape": (1.0, 2.0),
        "tsp100": (2.0, 2.0),
        "tsp200": (2.0, 2.0),
        "molecules": (1.3, 2.0),
        "n512": (2.0, 1.4),
        "tsp200-dropout": (1.0, 1.0),
        "tsp200-fp32": (1.0, 1.0),
    }
    for name, limits in speeds.items():
        for mode, limit in zip((FORWARD, TRAIN), limits, strict=True):
            yield Bar("floyd", name, mode, AUTO, "speed", limit, wl.FLOYDNET)
    for mode in (FORWARD, TRAIN):
        yield Bar("floyd", "tsp200-padded", mode, AUTO, "time", 1.15, baseline="tsp200")
    yield Bar("floyd", "n512", TRAIN, AUTO, "memory", 0.25, ("floydnet",))
    yield Bar("floyd", "n1024", TRAIN, AUTO, "memory", 4.0, baseline="n512")


def _floyd_replayed() -> Iterator[Bar]:
    speeds = {
        "n24": (2.5, 2.0),
        "molecules": (2.5, 2.0),
        "tsp200": (2.2, 1.55),
        **dict.fromkeys(("tsp200-bias", "n256-fp16", "n256-d128"), (1.15, 1.15)),
    }
    modes, rivals = (REPLAY, TRAIN_REPLAY), wl.COMPILED_FLOYDNET
    for name, limits in speeds.items():
        for mode, limit in zip(modes, limits, strict=True):
            yield Bar("floyd", f"{name}-replayed", mode, AUTO, "speed", limit, rivals)
    for mode in modes:
        yield Bar("floyd", "n53-lengths-replayed", mode, AUTO, "time", 0.7, baseline="n53-replayed")
    for sizes in itertools.product(wl.SWEEP_NODES, wl.SWEEP_HEAD_SIZES):
        yield sweep_bar(wl.sweep_workload(*sizes))
    for nodes, head_size in itertools.product(*wl.FP16_SWEEP):
        yield sweep_bar(wl.sweep_workload(nodes, head_size, "fp16"))


def sweep_bar(workload: wl.Workload) -> Bar:
    return Bar(wl.SWEEP, workload.name, TRAIN_REPLAY, AUTO, "speed", SWEEP_SPEED, workload.peers)


def _block_sparse() -> Iterator[Bar]:
    op, hopper = "block_sparse", ("fastvideo-sm90",)
    for name in ("small", "480p", "720p", "smooth"):
        for mode, limit in ((FORWARD, 1.0), (TRAIN, 1.15)):
            yield Bar(op, name, mode, "triton", "speed", 1.05, ("fastvideo-triton",))
            yield Bar(op, name, mode, "sm90", "speed", limit, hopper)
        yield Bar(op, name, TRAIN, "sm90", "memory", 0.65, hopper)
    for mode in (FORWARD, TRAIN):
        yield Bar(op, "smooth", mode, "sm90", "speed", 1.2, hopper, aim=True)


def _sliding_tile() -> Iterator[Bar]:
    op = "sliding_tile"
    for name, limit in {"wan-a": 1.05, "wan-b": 1.15, "hunyuan": 1.2}.items():
        for mode in (FORWARD, TRAIN):
            yield Bar(op, name, mode, "triton", "speed", 1.05, ("flex",))
        yield Bar(op, name, FORWARD, "sm90", "speed", limit, ("fastvideo-sm90",))
        yield Bar(op, name, TRAIN, "sm90", "speed", 1.25, ("flex",))
        yield Bar(op, name, FORWARD, "sm90", "rate", 630, aim=True)
        for backend in ("triton", "sm90"):
            for mode in (FORWARD, TRAIN):
                yield Bar(op, f"{name}-raster", mode, backend, "time", 1.1, baseline=name)


def _real_video() -> Iterator[Bar]:
    op, dense = "sliding_tile", (wl.DENSE_CUDNN,)
    limits = {
        "wan-480p": 0.95,
        "wan-720p": 0.95,
        "hunyuan-720p": 0.95,
        "cogvideox": 0.9,
        "wan-480p-full": 1.0,
    }
    for name, limit in limits.items():
        for mode in (FORWARD, TRAIN):
            yield Bar(op, name, mode, AUTO, "relative rate", limit, dense)
    yield Bar(op, "cogvideox", FORWARD, "sm90", "speed", 1.0, ("triton",))


def _eight_bits() -> Iterator[Bar]:
    blocks, tiles = "block_sparse", "sliding_tile"
    for op, name in ((tiles, "wan-a"), (blocks, "720p"), (blocks, "720p-b128")):
        yield Bar(op, f"{name}-8bit", FORWARD, "sm90", "speed", 1.1, (wl.CUDNN_FP8,))
    yield Bar(tiles, "wan-a-8bit", FORWARD, "sm90", "rate", 900, aim=True)
    for name in ("wan-720p", "hunyuan-720p"):
        yield Bar(tiles, f"{name}-8bit", FORWARD, "sm90", "speed", 1.2, (wl.SIXTEEN_BITS,))


def _sliding_chunk() -> Iterator[Bar]:
    op = "sliding_chunk_2d"
    for name, limits in {"fp32": (6.0, 4.0), "vil": (3.0, 3.0), "large": (2.0, 2.0)}.items():
        for mode, limit in zip((FORWARD, TRAIN), limits, strict=True):
            yield Bar(op, name, mode, AUTO, "speed", limit, wl.FLEX_ORDERS)
    for mode in (FORWARD, TRAIN):
        yield Bar(op, "vil-biased", mode, AUTO, "time", 1.5, baseline="vil")
        yield Bar(op, "vil-neighbor", mode, AUTO, "time", 0.5, baseline="vil")
    yield Bar(op, "vil-neighbor-replayed", TRAIN_REPLAY, AUTO, "time", 0.5, baseline="vil-replayed")
    # Four times the rate of a program for each chunk, which takes 0.92 and 2.93 ms on an H200.
    for mode, rate in ((FORWARD, 20.6), (TRAIN, 22.6)):
        yield Bar(op, "small-window", mode, AUTO, "rate", rate)


def _split_k() -> Iterator[Bar]:
    for name in ("mqa", "long", "batch"):
        yield Bar("split_k", name, REPLAY, AUTO, "speed", 0.95, wl.DECODERS)
    yield Bar("split_k", "ragged", REPLAY, AUTO, "speed", 1.3, ("xformers",))
    for name in ("mqa", "long", "batch", "ragged"):
        yield Bar("split_k", f"{name}-paged", REPLAY, AUTO, "time", 1.1, baseline=name)
    for name, limit in {"batch": 1.75, "ragged": 1.75, "long": 1.4}.items():
        for twin in (name, f"{name}-paged"):
            yield Bar("split_k", f"{twin}-fp8", REPLAY, AUTO, "speed", limit, baseline=twin)
    for option in ("softcap", "sinks"):
        yield Bar("split_k", f"batch-{option}", REPLAY, AUTO, "time", 1.05, baseline="batch")
    for name in ("batch", "long"):
        short = f"{name}-short"
        yield Bar("split_k", f"{name}-window", REPLAY, AUTO, "time", WINDOW_MARGIN, baseline=short)


def _dispatch() -> Iterator[Bar]:
    for workload in wl.WORKLOADS["cuda"]:
        op, name = workload.op, workload.name
        for mode in workload.modes:
            if mode in (HOST, HOST_GRAD):
                limit = 15 if mode == HOST else 30
                yield Bar(op, name, mode, AUTO, "added", limit, (wl.KERNEL_WITH_OUTPUTS,))
                # Stricter than the bar: any kernel function called by hand needs outputs too.
                yield Bar(op, name, mode, AUTO, "added", limit, (wl.BARE_KERNEL,), aim=True)
            elif op in ("block_sparse", "sliding_tile"):  # the ops with two GPU backends
                yield Bar(op, name, mode, AUTO, "time", 1.05, ("triton", "sm90"))


def _compiled_models() -> Iterator[Bar]:
    for nodes in (64, 200):
        for mode, limit in (("compiled", 1.0), ("reduce-overhead", 1.05)):
            name, rivals = f"n{nodes}-{mode}", ("floydnet-compiled",)
            yield Bar("floydnet_8_blocks", name, TRAIN, AUTO, "speed", limit, rivals)


def _cpu() -> Iterator[Bar]:
    for mode in (FORWARD, TRAIN):
        yield Bar("floyd", "tsp100", mode, "reference", "speed", 1.0, ("floydnet",))
    for op in ("block_sparse", "sliding_tile", "sliding_chunk_2d"):
        for mode in (FORWARD, TRAIN):
            yield Bar(op, "16k", mode, "reference", "speed", 2.0, wl.MASKED_SDPA)
            yield Bar(op, "16k-x10", mode, "reference", "time", TENFOLD, baseline="16k")
            yield Bar(op, "16k-x10", mode, "reference", "memory", TENFOLD, baseline="16k")


BARS: dict[str, tuple[Bar, ...]] = {
    "cuda": (
        *_floyd(),
        *_floyd_replayed(),
        *_block_sparse(),
        *_sliding_tile(),
        *_real_video(),
        *_eight_bits(),
        *_sliding_chunk(),
        *_split_k(),
        *_dispatch(),
        *_compiled_models(),
    ),
    "cpu": tuple(_cpu()),
}
"""The bars of each device type."""


def _value(measure: Measure, ours: Row, rival: Row) -> float:
    assert ours.ms and rival.ms
    if measure == "memory":
        assert ours.peak_bytes and rival.peak_bytes
        return ours.peak_bytes / rival.peak_bytes
    if measure == "relative rate":
        assert ours.tflops and rival.tflops
        return ours.tflops / rival.tflops
    return {
        "speed": rival.ms / ours.ms,
        "time": ours.ms / rival.ms,
        "added": (ours.ms - rival.ms) * 1e3,
        "rate": ours.tflops or 0.0,
    }[measure]


def _absence(name: str, row: Row | None) -> str:
    return f"{name} {'was not run' if row is None else row.status}"


def judge(bar: Bar, results: Results) -> Verdict:
    ours = results.find(bar.op, bar.workload, bar.mode, bar.subject)
    if ours is None or ours.ms is None:
        failed = ours is not None and ours.status == "failed"
        return Verdict(bar, holds=False if failed else None, note=_absence(bar.subject, ours))

    rivals = {name: results.find(bar.op, bar.workload, bar.mode, name) for name in bar.rivals}
    if bar.baseline:
        rivals = {bar.baseline: results.find(bar.op, bar.baseline, bar.mode, bar.subject)}
    timed = {name: row for name, row in rivals.items() if row is not None and row.ms is not None}
    absent = [_absence(name, row) for name, row in rivals.items() if name not in timed]
    if rivals and not timed:
        return Verdict(bar, note="; ".join(absent))
    name, rival = min(timed.items(), key=lambda item: item[1].ms or 0, default=("", ours))

    value = _value(bar.measure, ours, rival)
    holds = value >= bar.limit if bar.measure in HIGHER_IS_BETTER else value <= bar.limit
    notes = absent if rival.run == ours.run else [*absent, "from two runs"]
    no_op = results.find(bar.op, bar.workload, bar.mode, wl.NO_OP)
    if not holds and bar.measure == "speed" and no_op and no_op.ms:
        notes = [*notes, f"{ours.ms / no_op.ms:.2f}x the time of an op that does nothing"]
        if ours.ms <= NO_OP_MARGIN * no_op.ms:
            return Verdict(bar, value, True, name, "; ".join(notes))
    # An absent rival might have been the fastest, so it can confirm a miss but not a pass.
    return Verdict(bar, value, None if holds and absent else holds, name, "; ".join(notes))


def verdicts(results: Results) -> list[Verdict]:
    return [judge(bar, results) for bar in BARS.get(results.device_type, ())]
