"""One chart: the automatic choice against the fastest peer, on every workload that has one."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attn_dispatch._contract.files import replacing
from attn_dispatch.bench.results import Results, Row
from attn_dispatch.bench.tables import best_peer, headline_rows, speedup
from attn_dispatch.bench.workloads import SWEEP, TRAINING


def _panel(axes: Axes, results: Results, rows: list[Row], places: list[tuple[str, str]]) -> None:
    ops = list(dict.fromkeys(op for op, _ in places))
    for row in rows:
        ratio, peer = speedup(results, row), best_peer(results, row)
        assert ratio is not None and peer is not None
        height = places.index((row.op, row.workload))
        axes.barh(height, ratio - 1, 0.75, left=1, color=f"C{ops.index(row.op)}")
        label = f" {ratio:.2f}x {peer.contender}"
        axes.text(max(ratio, 1), height, label, fontsize=8, verticalalignment="center")
    axes.axvline(1, color="#444444", linewidth=0.8, linestyle="--")
    # On a linear axis one large gain would hide the difference between level and behind.
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    least, most = axes.dataLim.intervalx
    axes.set_xlim(0.8 * least, max(2, most) ** 1.5)  # Room for the labels.
    axes.spines[["top", "right"]].set_visible(False)


def chart(results: Results) -> Figure:
    rows = [row for row in headline_rows(results) if row.op != SWEEP]
    if not rows:
        raise ValueError("nothing to plot: no workload has a time for both us and a peer")
    places = sorted(dict.fromkeys(row.key[:2] for row in rows), key=lambda place: place[0])
    panels: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.mode in TRAINING):
        title = "Forward + backward" if row.mode in TRAINING else "Forward"
        panels.setdefault(title, []).append(row)

    figure = Figure(figsize=(10.5, 1.2 + 0.21 * len(places)), layout="constrained")
    [columns] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, shown) in zip(columns, panels.items(), strict=True):
        _panel(axes, results, shown, places)
        axes.set_title(title, fontsize=10)
    columns[0].set_yticks(range(len(places)), [f"{op}: {name}" for op, name in places], fontsize=8)
    columns[0].set_ylim(len(places) - 0.4, -0.6)
    figure.suptitle(f"Speed of attn_dispatch over the fastest peer, on {results.device}")
    return figure


def save(results: Results, path: Path) -> None:
    with replacing(path) as draft:
        chart(results).savefig(draft, dpi=130)
