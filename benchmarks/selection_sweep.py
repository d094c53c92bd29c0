"""Times the default and the tuned choice beside every eligible backend, on shapes from a seed.

The shapes compile in parallel. Each is then timed alone, by the process that compiled it.
"""

import argparse
import contextlib
import json
import multiprocessing
import shlex
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from option_types import positive
from selection_cases import DRAWS, Case, draw_cases

import attn_dispatch as ad
from attn_dispatch.bench import pool, timing
from attn_dispatch.bench.shapes import Inputs
from attn_dispatch.cli._output import print_table
from attn_dispatch.cli.bench import blank_results
from attn_dispatch.plugin import replacing

FORMAT_VERSION = 1
DEVICE = "cuda"
LIMITS = {"default": 1.10, "tuned": 1.03}
"""The most that each choice may take, over the best time."""
# Many short turns, so that all contenders meet the same clock.
ROUNDS, SECONDS_PER_ROUND = 5, 0.015


@dataclass(frozen=True)
class Row:
    op: str
    shape: str
    mode: str
    ms: dict[str, float]
    """By backend, or by "forward+backward" where the two differ."""
    choices: dict[str, str]
    """For each of `LIMITS`, a key of `ms`."""

    def ratio(self, choice: str) -> float:
        return self.ms[self.choices[choice]] / min(self.ms.values())


class Contender(NamedTuple):
    label: str
    step: timing.Step


def label_of(choice: ad.Choice) -> str:
    return "+".join(dict.fromkeys(v.label for v in (choice.forward, choice.backward) if v))


def _contender(case: Case, inputs: Inputs, backend: str | None = None) -> Contender:
    label = label_of(ad.explain(case.op, **inputs, backend=backend))
    leaves = list(case.shape.leaves(inputs).values())
    upstream = case.shape.upstream(DEVICE, leaves[0]) if case.train else None

    def step() -> object:
        out = ad.call(case.op, **inputs, backend=backend)
        return torch.autograd.grad(out, leaves, upstream) if case.train else out

    return Contender(label, step)


def _backends(case: Case, inputs: Inputs) -> list[Contender]:
    """Each eligible backend but `reference`. Where one lacks a direction, the default's serves."""
    choice = ad.explain(case.op, **inputs)
    names = dict.fromkeys(v.backend for v in choice.verdicts if not v.reasons)
    defaults = [name for name in (choice.backward_backend, choice.backend) if name]
    orders = (dict.fromkeys([name, *defaults]) for name in names if name != "reference")
    return [_contender(case, inputs, ",".join(order)) for order in orders]


def _tune(case: Case, inputs: Inputs) -> None:
    with ad.tune(host_time=False, progress=False):
        _contender(case, inputs).step()


def warm_up(case: Case) -> None:
    inputs = case.inputs(DEVICE)
    ad.load_tuning(None)
    for contender in _backends(case, inputs):
        contender.step()
    # For the kernels that come second in their backend. These times are dropped.
    _tune(case, inputs)
    del inputs, contender
    torch.cuda.empty_cache()


def _row(case: Case) -> Row:
    inputs = case.inputs(DEVICE)
    graphs: dict[str, timing.Step] = {}

    def enter(contender: Contender) -> str:
        """A graph keeps its kernels under any later table. The same ones are timed only once."""
        if contender.label not in graphs:
            graphs[contender.label] = timing.captured(contender.step)
        return contender.label

    ad.load_tuning(None)
    for contender in _backends(case, inputs):
        enter(contender)
    choices = {"default": enter(_contender(case, inputs))}
    _tune(case, inputs)
    choices["tuned"] = enter(_contender(case, inputs))

    medians = timing.medians_in_turns([*graphs.values()] * ROUNDS, DEVICE, SECONDS_PER_ROUND)
    ms = {
        label: round(statistics.median(time for time, _ in medians[place :: len(graphs)]), 5)
        for place, label in enumerate(graphs)
    }
    return Row(case.op, str(case), "train" if case.train else "forward", ms, choices)


def measure(case: Case) -> Row:
    row = _row(case)
    torch.cuda.empty_cache()  # For the other processes.
    return row


@contextlib.contextmanager
def warmed_up(cases: Sequence[Case], workers: int) -> Iterator[Iterator[Row]]:
    """Compiles all cases, and gives an iterator that measures them."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(workers)]
        # Some backends keep what they compile in the process, so each case stays with its own.
        owners, busy = [], dict[Future[None], ProcessPoolExecutor]()
        for case in cases:
            if not idle:
                done = next(as_completed(busy))
                done.result()
                idle.append(busy.pop(done))
            print("compiling", case.op, case, file=sys.stderr, flush=True)
            owners.append(idle.pop())
            busy[owners[-1].submit(warm_up, case)] = owners[-1]
        for future in busy:
            future.result()
        yield (owner.submit(measure, c).result() for owner, c in zip(owners, cases, strict=True))


def save(path: Path, command: str, rows: Sequence[Row]) -> None:
    """As JSON, with one row to a line."""
    results = blank_results(DEVICE, command)
    head = {"version": FORMAT_VERSION, "device": results.device, **asdict(results.runs[0])}
    lines = ",".join(f"\n  {json.dumps(asdict(row))}" for row in rows)
    text = json.dumps(head, indent=1).removesuffix("\n}") + f',\n "rows": [{lines}\n ]\n}}\n'
    with replacing(path) as draft:
        draft.write_text(text)


def report(rows: Sequence[Row]) -> bool:
    """Prints the rows, and says whether all are within `LIMITS`."""
    cells = [
        (
            row.op,
            row.shape,
            row.mode,
            ", ".join(f"{label} {ms:.3f}" for label, ms in row.ms.items()),
            *(f"{row.choices[choice]} {row.ratio(choice):.3f}x" for choice in LIMITS),
        )
        for row in rows
    ]
    header = ("Op", "Shape", "Mode", "ms", *map(str.capitalize, LIMITS))
    print_table("Each choice's time over the best", header, cells)
    for choice, limit in LIMITS.items():
        ratios = [row.ratio(choice) for row in rows]
        within = sum(ratio <= limit for ratio in ratios)
        print(f"{choice}: {within} of {len(rows)} within {limit:.2f}x; worst {max(ratios):.3f}x")
    return all(row.ratio(choice) <= limit for row in rows for choice, limit in LIMITS.items())


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=positive, default=30)
    parser.add_argument("--ops", choices=DRAWS, nargs="+", default=list(DRAWS))
    parser.add_argument("--workers", type=positive, help="processes that compile")
    parser.add_argument("-o", "--output", type=Path, help="save JSON here after every row")
    options = parser.parse_args()
    if options.output and not options.output.parent.is_dir():
        parser.error(f"{options.output.parent} is not a folder")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return options


def main() -> int:
    options = _options()
    words = ["--seed", str(options.seed), "--shapes", str(options.shapes), "--ops", *options.ops]
    command = shlex.join(["python", "benchmarks/selection_sweep.py", *words])
    cases = draw_cases(options.seed, options.shapes, options.ops)
    rows = []
    with warmed_up(
        cases, min(len(cases), options.workers or pool.default_workers(DEVICE))
    ) as timed:
        for row in timed:
            rows.append(row)
            print("timed", row.op, row.shape, row.ms, file=sys.stderr, flush=True)
            if options.output:
                save(options.output, command, rows)
    return 0 if report(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
