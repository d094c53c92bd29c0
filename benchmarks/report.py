"""Writes benchmarks/RESULTS.md, docs/performance.md and its chart from benchmarks/results/*.json.

Files from one device are merged in the order of their names, and a later row replaces an earlier.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import performance_page

from attn_dispatch.bench import bars, results, tables
from attn_dispatch.bench.results import Results
from attn_dispatch.plugin import replacing

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "performance.md"
FULL_PAGE = ROOT / "benchmarks" / "RESULTS.md"
CHART = PAGE.with_suffix(".png")

INTRODUCTION = """\
# Every row, and the verdict on every bar

`python benchmarks/report.py` generates this page from `benchmarks/results`.
[README.md](README.md) gives the method and says how to run the peers.
[docs/performance.md](../docs/performance.md) is the summary, and has the workloads' shapes.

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
    eight_bits = tables.errors_beside_speed(device)
    sections = {
        "Missed bars": tables.bars(verdict for verdict in verdicts if verdict.holds is False),
        "Every bar": tables.bars(verdicts),
        **{f"Figures for `{op}`": tables.measurements(device, op) for op in ops},
        **({"With 8 bits allowed": eight_bits} if eight_bits.rows else {}),
        "Contenders without a figure": tables.absences(device),
    }
    for title, table in sections.items():
        yield f"### {title}"
        yield tables.markdown(table) if table.rows else "None."


def render(devices: list[Results]) -> str:
    blocks = [INTRODUCTION, *(block for device in devices for block in _section(device))]
    return "\n\n".join(blocks) + "\n"


def pages(devices: list[Results]) -> dict[Path, str]:
    return {FULL_PAGE: render(devices), PAGE: performance_page.render(devices)}


def main() -> None:
    from attn_dispatch.bench import plot

    devices = load_devices(RESULTS)
    if not devices or devices[0].device_type != "cuda":
        raise SystemExit(f"no GPU results in {RESULTS}; save some: attn-dispatch bench -o FILE")
    for path, text in pages(devices).items():
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    plot.save(devices[0], CHART)


if __name__ == "__main__":
    main()
