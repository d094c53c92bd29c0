"""Times floyd's training step beside compiled FloydNet, over graph sizes and head sizes.

Both are replayed from CUDA graphs. The shapes compile in parallel, and are then timed one by one.
"""

import argparse
import itertools
import math
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import torch
from option_types import positive

from attn_dispatch.bench import bars, plan, pool, tables
from attn_dispatch.bench import workloads as wl
from attn_dispatch.bench.results import AUTO
from attn_dispatch.bench.shapes import DTYPES
from attn_dispatch.cli._output import print_table
from attn_dispatch.cli.bench import blank_results

DEVICE = "cuda"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=positive, nargs="+", default=wl.SWEEP_NODES)
    parser.add_argument("--head-sizes", type=positive, nargs="+", default=wl.SWEEP_HEAD_SIZES)
    parser.add_argument("--dtypes", choices=DTYPES, nargs="+", default=["bf16"])
    parser.add_argument("--workers", type=positive, help="processes that compile")
    parser.add_argument("-o", "--output", type=Path, help="save JSON here after every row")
    options = parser.parse_args()
    if options.output and not options.output.parent.is_dir():
        parser.error(f"{options.output.parent} is not a folder")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return options


def _command(options: argparse.Namespace) -> str:
    words = ["python", "benchmarks/floyd_sweep.py"]
    for name in ("nodes", "head_sizes", "dtypes"):
        words += [f"--{name.replace('_', '-')}", *map(str, getattr(options, name))]
    return shlex.join(words)


def main() -> int:
    options = _options()
    pool.start_server(DEVICE)
    sizes = itertools.product(options.nodes, options.head_sizes, options.dtypes)
    workloads = list(itertools.starmap(wl.sweep_workload, dict.fromkeys(sizes)))
    jobs = plan.make_jobs(workloads, DEVICE, (AUTO, *wl.COMPILED_FLOYDNET))
    results = blank_results(DEVICE, _command(options))
    workers = min(len(jobs), options.workers or pool.default_workers(DEVICE))

    def announce(phase: str, job: plan.Job) -> None:
        print(phase, job.workload.name, file=sys.stderr, flush=True)

    for row in pool.run(jobs, workers, None, math.inf, announce):
        results.rows.append(replace(row, op=wl.SWEEP))
        if options.output:
            results.save(options.output)

    shown = {
        f"floyd on {results.device}": tables.measurements(results, wl.SWEEP),
        "No figure": tables.absences(results),
        "Bars": tables.bars(bars.judge(bars.sweep_bar(w), results) for w in workloads),
    }
    for title, table in shown.items():
        if table.rows:
            print_table(title, *table)
    return any(row.contender == AUTO and row.status != "ok" for row in results.rows)


if __name__ == "__main__":
    sys.exit(main())
