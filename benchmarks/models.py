"""Times FloydNet's train step and `video_sparse_attn` beside the originals, on a GPU.

Both sides run the same model on the same random data; only the import differs.
"""

import argparse
import copy
import datetime
import importlib
import importlib.metadata
import math
import os
import platform
import shlex
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch.bench import timing
from attn_dispatch.bench.results import AUTO, Results, Row, Run, load, merge
from attn_dispatch.compat import fastvideo, floydnet

Step = Callable[[], list[Tensor]]

DEVICE = "cuda"
PUBLISHED = Path(__file__).parent / "results/models.json"
HEAD_SIZES = {"floydnet": 64, "fastvideo": 128}
# The sides take short turns, so that a drifting clock or a busy host slows both.
FEWEST_ROUNDS, TURN_SECONDS = 3, 0.1
# Two bf16 computations of the same thing lie about 0.5% apart.
LARGEST_GAP = 0.02
# Inductor warms a CUDA graph up in one step and records it in the next.
WARMING_STEPS = 3
STEP_MODES = {
    "eager": "eager",
    "compiled": "default",
    "reduce-overhead": "reduce-overhead",
    "captured": "captured",
}


class Race(NamedTuple):
    model: str
    mode: str
    peer: str
    theirs: Step
    ours: Step
    replayed: bool = False


def floydnet_blocks(
    batch: int, heads: int, nodes: int, blocks: int = 1, mode: str = "eager"
) -> Iterator[Race]:
    """Forward, backward and AdamW for `PivotalAttentionBlock`s on padded graphs, in bf16.

    `mode` is "eager", a mode of `torch.compile`, or "captured": compiled, then captured by hand.
    """
    import floydnet as original

    width = heads * HEAD_SIZES["floydnet"]
    layers = (original.PivotalAttentionBlock(width, heads) for _ in range(blocks))
    start = torch.nn.ModuleList(layers).to(DEVICE)
    for block in start:  # It starts at zero, which would hide the attention from the check.
        torch.nn.init.xavier_uniform_(block.c_proj.weight, gain=blocks**-0.5)
    data = torch.randn(batch, nodes, nodes, width, device=DEVICE)
    upstream = torch.randn_like(data)
    sizes = torch.randint(9 * nodes // 10, nodes, (batch, 1), device=DEVICE)
    absent = torch.arange(nodes, device=DEVICE) >= sizes
    mask = absent[:, None, :, None, None] | absent[:, None, None, None, :]

    def through(stack: torch.nn.ModuleList, x: Tensor, mask: Tensor) -> Tensor:
        for block in stack:
            x = block(x, mask)
        return x

    def training(attention: Callable[..., Tensor]) -> Step:
        stack, x = copy.deepcopy(start), data.clone().requires_grad_()
        by_hand = mode == "captured"
        optimizer = torch.optim.AdamW(stack.parameters(), 1e-5, fused=True, capturable=by_hand)
        forward = through
        if mode != "eager":
            forward = torch.compile(
                through, fullgraph=True, dynamic=False, mode="default" if by_hand else mode
            )

        def step() -> list[Tensor]:
            original.transformer.pivotal_attention = attention
            if mode == "reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(DEVICE, torch.bfloat16):
                out = forward(stack, x, mask)
            out.backward(upstream)
            optimizer.step()
            results = [out.detach(), stack[0].c_qkv.weight.grad, stack[0].c_proj.weight.grad]
            optimizer.zero_grad()
            x.grad = None
            return results

        return timing.captured(step) if by_hand else step

    steps = training(original.pivotal_attention), training(floydnet.pivotal_attention)
    model = "floydnet_block" if blocks == 1 else f"floydnet_{blocks}_blocks"
    peer = "floydnet" if mode == "eager" else "floydnet-compiled"
    yield Race(model, "train", peer, *steps, replayed=mode in ("reduce-overhead", "captured"))


def video_sparse_attn(heads: int, canvas: tuple[int, ...], topk: int) -> Iterator[Race]:
    """The gated composite on a video in 4x4x4 tiles, against FastVideo's SM90 kernels."""
    import fastvideo_kernel as original

    # In each of these cases the package would run its slower Triton kernels and say nothing.
    extension = importlib.import_module("fastvideo_kernel._C.fastvideo_kernel_ops")
    forced = map(os.environ.get, ("FASTVIDEO_VSA_TRITON", "FASTVIDEO_KERNEL_VSA_FORCE_TRITON"))
    hopper = torch.cuda.get_device_capability() == (9, 0)
    if "1" in forced or not hopper or not hasattr(extension, "block_sparse_bwd"):
        raise SystemExit("FastVideo's SM90 kernels are turned off, or cannot run on this GPU.")

    tiles = fastvideo.VideoTiles(canvas, device=DEVICE)
    shape = (1, heads, math.prod(canvas), HEAD_SIZES["fastvideo"])
    *leaves, upstream = (
        tiles.pad(torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)) for _ in range(5)
    )
    q, k, v, gate = (leaf.requires_grad_() for leaf in leaves)

    def step(package: Any, train: bool) -> list[Tensor]:
        sizes = tiles.block_sizes
        with torch.set_grad_enabled(train):
            out = package.video_sparse_attn(q, k, v, sizes, sizes, topk, (4, 4, 4), gate)
        return [out.detach(), *(torch.autograd.grad(out, leaves, upstream) if train else ())]

    for mode in ("forward", "train"):
        steps = (partial(step, package, mode == "train") for package in (original, fastvideo))
        yield Race("video_sparse_attn", mode, "fastvideo-sm90", *steps)


WORKLOADS: dict[str, Callable[[], Iterator[Race]]] = {
    "tsp100": partial(floydnet_blocks, batch=1, heads=6, nodes=100),
    "tsp200": partial(floydnet_blocks, batch=1, heads=6, nodes=200),
    "molecules": partial(floydnet_blocks, batch=48, heads=4, nodes=40),
    "n512": partial(floydnet_blocks, batch=1, heads=6, nodes=512),
    "tsp200-compiled": partial(floydnet_blocks, batch=1, heads=6, nodes=200, mode="default"),
    "n512-compiled": partial(floydnet_blocks, batch=1, heads=6, nodes=512, mode="default"),
    **{
        f"n{nodes}-{name}": partial(floydnet_blocks, 1, heads=6, nodes=nodes, blocks=8, mode=mode)
        for nodes in (64, 200)
        for name, mode in STEP_MODES.items()
    },
    "480p": partial(video_sparse_attn, heads=12, canvas=(16, 28, 52), topk=73),
    "480p-ragged": partial(video_sparse_attn, heads=12, canvas=(21, 30, 52), topk=125),
    "720p": partial(video_sparse_attn, heads=40, canvas=(20, 48, 80), topk=120),
}


def check(race: Race) -> float:
    """Warms both sides, and returns the largest relative gap between their results."""
    # The next step of either side may overwrite what a CUDA graph returned.
    ours, theirs = ([result.clone() for result in step()] for step in (race.ours, race.theirs))
    for step in (race.ours, race.theirs) * WARMING_STEPS:
        step()
    pairs = zip(ours, theirs, strict=True)
    gaps = [(a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32) for a, b in pairs]
    gap = torch.stack(gaps).max().item()
    if not gap <= LARGEST_GAP:
        raise SystemExit(f"{race.model} ({race.mode}) differs from {race.peer} by {gap:.2%}.")
    return gap


def measure(workload: str, race: Race, gap: float, seconds: float) -> Iterator[Row]:
    steps = {race.peer: race.theirs, AUTO: race.ours}
    count = max(FEWEST_ROUNDS, round(seconds / TURN_SECONDS))
    rounds = [
        {name: timing.median_ms(step, DEVICE, seconds / count) for name, step in steps.items()}
        for _ in range(count)
    ]
    for name, step in steps.items():
        medians, repeats = zip(*(times[name] for times in rounds), strict=True)
        yield Row(
            race.model,
            workload,
            race.mode,
            name,
            ms=statistics.median(medians),
            repeats=sum(repeats),
            # A CUDA graph took its memory beforehand.
            peak_bytes=None if race.replayed else timing.peak_bytes(step, DEVICE),
            error=gap if name == AUTO else None,
        )


def blank_results(command: str) -> Results:
    packages = ("attn-dispatch", "torch", "triton", "floydnet", "fastvideo-kernel")
    found = {name: list(importlib.metadata.distributions(name=name)) for name in packages}
    versions = {name: matches[0].version for name, matches in found.items() if matches}
    versions["python"] = platform.python_version()
    backends = [backend.name for backend in ad.backends() if backend.available]
    run = Run(command, datetime.date.today().isoformat(), versions, backends)
    return Results(DEVICE, torch.cuda.get_device_name(), [run])


def save(results: Results, output: Path | None) -> None:
    """Without `output`, the published rows of this card's other workloads are kept."""
    if output is None and PUBLISHED.exists():
        earlier = load(PUBLISHED)
        if earlier.device == results.device:
            results = _without_idle_runs(merge([earlier, results]))
    results.save(output or PUBLISHED)


def _without_idle_runs(results: Results) -> Results:
    used = sorted({row.run for row in results.rows})
    rows = [replace(row, run=used.index(row.run)) for row in results.rows]
    return replace(results, runs=[results.runs[index] for index in used], rows=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    parser.add_argument("--output", type=Path, help="default: update results/models.json")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    results = blank_results(shlex.join(["python", "benchmarks/models.py", *sys.argv[1:]]))
    for workload in options.workload:
        torch.compiler.reset()  # The workloads share one function, and its limit on recompiles.
        torch.manual_seed(0)
        for race in WORKLOADS[workload]():
            theirs, ours = measure(workload, race, check(race), options.seconds)
            results.rows += [theirs, ours]
            save(results, options.output)
            assert theirs.ms and ours.ms
            print(
                f"{race.model} {workload} {race.mode}: {ours.ms:.2f} ms, "
                f"{race.peer} {theirs.ms:.2f} ms ({theirs.ms / ours.ms:.2f}x)"
            )


if __name__ == "__main__":
    main()
