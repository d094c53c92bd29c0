"""`attn-dispatch check`."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import typer

import attn_dispatch
from attn_dispatch._contract.checks import suggestion
from attn_dispatch._contract.files import replacing
from attn_dispatch._select import override, registry
from attn_dispatch.cli._output import check_writable, print_table, progress_bar
from attn_dispatch.cli.info import environment
from attn_dispatch.testing import Cell, Outcome, _report, cells, run_cells

_MOST_RANDOM_CASES = 100_000
_MOST_WORKERS = 61  # The limit of a process pool on Windows.


def _default_workers(matrix: list[Cell]) -> int:
    """Several only for a GPU, where compiling kernels takes most of the time."""
    on_gpu = any(cell.device.startswith("cuda") for cell in matrix)
    memory = max(device.memory for device in attn_dispatch.devices())
    return max(1, min(os.cpu_count() or 1, 16, memory // (8 << 30))) if on_gpu else 1


def _misspellings(backends: Collection[str]) -> Iterator[str]:
    """Registration lets unknown ops and options pass, since another release may have them."""
    specs = registry.ops()
    for name, backend in registry.backends().items():
        for kernel in backend.kernels if name in backends else ():
            if (spec := specs.get(kernel.op)) is None:
                yield f"{name} names the unknown op {kernel.op!r}.{suggestion(kernel.op, specs)}"
                continue
            biases = (f"grad:{bias}" for bias in spec.names("bias"))
            known = {*spec.parameters, *spec.traits, *biases, "return_lse", "return_stats"}
            for option in sorted(set(kernel.options) - known):
                yield f"{name} declares the unknown option {option!r}.{suggestion(option, known)}"


def _problems(outcomes: list[Outcome], backend: str | None) -> list[str]:
    ran = {o.cell.backend for o in outcomes if o.status in ("passed", "interpreted", "failed")}
    reasons = {status.name: status.reason for status in attn_dispatch.backends()}
    problems = [
        f"{name} ran nothing: {reasons.get(name) or 'it takes no case asked for, or there is none'}"
        for name in override.parse(backend) or ()
        if name not in ran
    ]
    problems += dict.fromkeys(_misspellings(override.parse(backend) or ()))
    if failures := sum(outcome.status == "failed" for outcome in outcomes):
        problems.append(f"{failures} of {len(outcomes)} cells failed")
    return problems or ([] if ran else ["no backend ran anything"])


def check(
    backend: Annotated[str | None, typer.Option(help="Only these backends.")] = None,
    device: Annotated[str | None, typer.Option(help="Only this device: cpu, cuda:1...")] = None,
    op: Annotated[str | None, typer.Option(help="Only this op.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only a few cases of each op.")] = False,
    random: Annotated[
        int,
        typer.Option(
            min=0,
            max=_MOST_RANDOM_CASES,
            help="Run this many seeded random cases of each built-in op instead.",
        ),
    ] = 0,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes to run in.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Save every cell here.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Save the table here.")] = None,
    permission: Annotated[
        str | None, typer.Option(help="Only the kernels that need this one, such as allow_8bit.")
    ] = None,
) -> None:
    """Run the conformance suite. Exits with 1 on a failure, or if a named backend ran nothing."""
    for option, path in (("--json", json_file), ("--markdown", markdown)):
        if path is not None:
            check_writable(option, path)
    matrix = cells(
        backend=backend, device=device, op=op, quick=quick, random=random, permission=permission
    )
    with progress_bar() as progress:
        workers = min(workers or _default_workers(matrix), max(len(matrix), 1), _MOST_WORKERS)
        running = run_cells(matrix, workers=workers)
        by_cell = {o.cell: o for o in progress.track(running, len(matrix), description="checking")}
    outcomes = [by_cell[cell] for cell in matrix]
    for path, render in ((json_file, _report.as_json), (markdown, _report.as_markdown)):
        if path is not None:
            with replacing(path) as draft:
                draft.write_text(render(outcomes, environment()), encoding="utf-8")
    for note in _report.notes(outcomes):
        typer.echo(note)
    print_table("\nConformance", _report.COLUMNS, _report.summary(outcomes))
    if problems := _problems(outcomes, backend):
        typer.echo(f"error: {'; '.join(problems)}", err=True)
        raise typer.Exit(1)
