"""`attn-dispatch bench`."""

import datetime
import math
import platform
import shlex
from pathlib import Path
from typing import Annotated

import torch
import typer

import attn_dispatch
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch.bench import bars, plan, pool, tables
from attn_dispatch.bench.peers import PACKAGES
from attn_dispatch.bench.results import Results, Run
from attn_dispatch.bench.workloads import SECONDS_PER_ROW
from attn_dispatch.cli._output import check_picture, check_writable, print_table, progress_bar
from attn_dispatch.cli.info import versions


def _listed(values: list[str] | None) -> list[str]:
    """The values of an option that may be repeated or given with commas."""
    return [part.strip() for value in values or () for part in value.split(",")]


def _versions(device: str) -> dict[str, str]:
    found = versions("triton", *PACKAGES)
    if device == "cuda":
        found["cudnn"] = str(torch.backends.cudnn.version())
    return found


def _command(ops: list[str], options: dict[str, str]) -> str:
    """The command that repeats a run, from the options that bear on its figures."""
    words = [word for option, value in options.items() if value for word in (option, value)]
    return shlex.join(["attn-dispatch", "bench", *ops, *words])


def blank_results(device: str, command: str) -> Results:
    backends = [backend.name for backend in attn_dispatch.backends()]
    run = Run(command, datetime.date.today().isoformat(), _versions(device), backends)
    if device == "cuda":
        return Results(device, torch.cuda.get_device_name(), [run])
    return Results(device, f"{platform.machine()} CPU ({torch.get_num_threads()} threads)", [run])


def _print(results: Results) -> None:
    ops = dict.fromkeys(row.op for row in results.rows)
    shown = {f"{op} on {results.device}": tables.measurements(results, op) for op in ops}
    shown["With 8 bits allowed"] = tables.errors_beside_speed(results)
    shown["No figure"] = tables.absences(results)
    shown["Bars"] = tables.bars(v for v in bars.verdicts(results) if v.value is not None)
    for title, (header, rows) in shown.items():
        if rows:
            print_table(title, header, rows)
    if any(row.chose for row in results.rows):
        typer.echo("* the automatic choice")


def bench(
    op: Annotated[list[str] | None, typer.Argument(help="Ops to time. Default: all.")] = None,
    workload: Annotated[list[str] | None, typer.Option(help="Only these workloads.")] = None,
    backend: Annotated[
        list[str] | None, typer.Option(help="Only these backends and peers; 'auto' is one.")
    ] = None,
    mode: Annotated[
        list[str] | None,
        typer.Option(help="Only these: forward, train, replay, train-replay, host, host-grad."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Your own sizes, as changes to a workload: batch=2,heads=4,grid=28x28."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cuda or cpu. Default: cuda if any.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save JSON here after every row.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Save a chart here.")] = None,
    seconds: Annotated[
        float | None,
        typer.Option(help=f"Time to repeat each row. Default: {SECONDS_PER_ROW}, longer on video."),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(help="Start no further row after this many seconds.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Processes that compile. Default: what the machine holds.")
    ] = None,
) -> None:
    """Time our backends beside the peers that are installed, and check every result."""
    numbers = {"--seconds": seconds, "--time-limit": time_limit, "--workers": workers}
    for option, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            raise InvalidInputError(f"{option} is {number}; expected a positive number")
    if device == "cuda" and not torch.cuda.is_available():
        raise InvalidInputError("--device cuda: torch sees no GPU; try --device cpu")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if output:
        check_writable("--output", output)
    if plot:
        check_picture("--plot", plot)
    workloads = plan.choose_workloads(device, *map(_listed, (op, workload, mode, shape)))
    jobs = plan.make_jobs(workloads, device, _listed(backend))

    pool.start_server(device)
    filters = {"--workload": workload, "--backend": backend, "--mode": mode, "--shape": shape}
    options = {option: ",".join(_listed(values)) for option, values in filters.items()}
    options["--device"] = "cpu" if device == "cpu" else ""
    options["--seconds"] = "" if seconds is None else f"{seconds:g}"
    results = blank_results(device, _command(_listed(op), options))
    workers = min(len(jobs), workers or pool.default_workers(device))
    with progress_bar() as progress:
        task = progress.add_task("starting", total=len(jobs) * (2 if workers > 1 else 1))

        def announce(phase: str, job: plan.Job) -> None:
            progress.update(task, description=f"{phase} {job}", advance=1)

        limit = time_limit or math.inf
        for row in pool.run(jobs, workers, seconds, limit, announce):
            results.rows.append(row)
            if output:
                results.save(output)

    if json:
        typer.echo(results.to_json(), nl=False)
    else:
        _print(results)
    problems = _problems(results, jobs)
    if plot:
        from attn_dispatch.bench.plot import save

        try:
            save(results, plot)
        except ValueError as error:
            problems.append(str(error))
    if problems:
        typer.echo(f"error: {'; '.join(problems)}", err=True)
        raise typer.Exit(1)


def _problems(results: Results, jobs: list[plan.Job]) -> list[str]:
    """What makes the command fail. A missed bar does not, and nor does a peer's failure."""
    done = {(row.op, row.workload, row.contender) for row in results.rows}
    left = sum((job.workload.op, job.workload.name, job.contender) not in done for job in jobs)
    failed = {r.contender for r in results.rows if r.status == "failed"}
    problems = [f"{name} failed" for name in sorted(failed) if results.is_ours(name)]
    if left:
        problems.append(f"the time limit left {left} of {len(jobs)} jobs undone")
    elif all(row.ms is None for row in results.rows):
        problems.append("nothing could be timed")
    return problems
