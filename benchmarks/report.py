"""Writes docs/performance.md and its chart from the JSON files in benchmarks/results.

Files from one device are merged in the order of their names, and a later row replaces an earlier.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from attn_dispatch.bench import bars, results, tables
from attn_dispatch.bench.results import Results
from attn_dispatch.bench.shapes import Shape
from attn_dispatch.bench.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".png")

INTRODUCTION = f"""\
# Performance

`python benchmarks/report.py` generates this page from `benchmarks/results`.
[benchmarks/README.md](../benchmarks/README.md) gives the method and says how to run the peers.

![Speed over the fastest peer on each workload]({CHART.name})

`auto` is the automatic choice, and a star marks the backend that it takes. `train` is forward plus
backward, `replay` a forward replayed from a CUDA graph, `train-replay` both directions replayed,
and `host` the host time of one call.
`dense-cudnn` is unmasked attention on the same tensors, compared by its rate. `16-bit` is the
automatic choice without `allow_8bit`. A bar is `open` when a row that it needs is absent."""


def load_devices(folder: Path) -> list[Results]:
    """One set of results for each device, GPUs first."""
    parts: dict[str, list[Results]] = {}
    for path in sorted(folder.glob("*.json")):
        part = results.load(path)
        parts.setdefault(part.device, []).append(part)
    return sorted(map(results.merge, parts.values()), key=lambda one: one.device_type == "cpu")


def _markdown(table: tables.Table) -> str:
    lines = (table.header, ("---",) * len(table.header), *table.rows)
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def _describe(shape: Shape) -> str:
    words = []
    for field in fields(shape):
        value = getattr(shape, field.name)
        if field.name == "windows" and len(value) > 1:
            value = ", ".join(f"{count} of {window}" for window, count in Counter(value).items())
        elif field.name == "windows":
            value = value[0]
        if value:
            words.append(field.name if value is True else f"{field.name} {value}")
    return "; ".join(words)


def _losses(device: Results) -> tables.Table:
    cells: list[tuple[str, ...]] = []
    for row in tables.headline_rows(device):
        ratio, peer = tables.speedup(device, row), tables.best_peer(device, row)
        if ratio is not None and peer is not None and ratio < 1:
            cells.append((*row.key, peer.contender, f"{ratio:.3f}x"))
    return tables.Table(("Op", "Workload", "Mode", "Ours", "Faster peer", "Our speed"), cells)


def _section(device: Results) -> Iterator[str]:
    yield f"## {device.device}"
    for index in sorted({row.run for row in device.rows}):
        run = device.runs[index]
        versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
        yield f"`{run.command}`, on {run.date}, with {versions}."

    verdicts = bars.verdicts(device)
    required = Counter(verdict.holds for verdict in verdicts if not verdict.bar.aim)
    yield (
        f"Of {required.total()} bars, {required[True]} hold, {required[False]} are missed and "
        f"{required[None]} are open. Aims are listed with them and not counted."
    )
    ops = dict.fromkeys(row.op for row in device.rows)
    measured = {row.key[:2] for row in device.rows}
    workloads: list[tuple[str, ...]] = [
        (workload.op, workload.name, _describe(workload.shape))
        for workload in WORKLOADS[device.device_type]
        if (workload.op, workload.name) in measured
    ]
    eight_bits = tables.errors_beside_speed(device)
    sections = {
        "Where a peer is faster": _losses(device),
        "Missed bars": tables.bars(verdict for verdict in verdicts if verdict.holds is False),
        "Every bar": tables.bars(verdicts),
        **{f"Figures for `{op}`": tables.measurements(device, op) for op in ops},
        **({"With 8 bits allowed": eight_bits} if eight_bits.rows else {}),
        "Contenders without a figure": tables.absences(device),
        "Workloads": tables.Table(("Op", "Workload", "Shape"), workloads),
    }
    for title, table in sections.items():
        yield f"### {title}"
        yield _markdown(table) if table.rows else "None."


def render(devices: list[Results]) -> str:
    blocks = [INTRODUCTION, *(block for device in devices for block in _section(device))]
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    from attn_dispatch.bench import plot

    devices = load_devices(RESULTS)
    if not devices:
        raise SystemExit(f"no results in {RESULTS}; save some with: attn-dispatch bench -o FILE")
    PAGE.write_text(render(devices), encoding="utf-8")
    plot.save(devices[0], CHART)


if __name__ == "__main__":
    main()
