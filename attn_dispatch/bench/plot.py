"""One chart: the automatic choice against the fastest peer, on every workload that has one."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from attn_dispatch.bench.results import Results
from attn_dispatch.bench.tables import best_peer, headline_rows, speedup
from attn_dispatch.bench.workloads import TRAIN

COLOURS = {"forward": "#2a6fbb", "forward + backward": "#e08a2e"}


def chart(results: Results) -> Figure:
    rows = headline_rows(results)
    if not rows:
        raise ValueError("nothing to plot: no workload has a time for both us and a peer")
    places = list(dict.fromkeys((row.op, row.workload) for row in rows))
    figure = Figure(figsize=(8, 1.3 + 0.4 * len(places)), layout="constrained")
    axes = figure.subplots()
    for index, (label, colour) in enumerate(COLOURS.items()):
        series = [row for row in rows if (row.mode == TRAIN) == bool(index)]
        if not series:
            continue
        ratios = [speedup(results, row) or 0 for row in series]
        heights = [places.index((row.op, row.workload)) + 0.4 * index - 0.2 for row in series]
        drawn = axes.barh(heights, ratios, 0.38, color=colour, label=label)
        peers = [peer.contender for row in series if (peer := best_peer(results, row))]
        labels = [f"{ratio:.2f}x {peer}" for ratio, peer in zip(ratios, peers, strict=True)]
        axes.bar_label(drawn, labels, padding=3, fontsize=8)
    axes.axvline(1, color="#444444", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_yticks(range(len(places)), [f"{op}: {name}" for op, name in places], fontsize=9)
    axes.set_ylim(len(places) - 0.4, -0.6)
    axes.margins(x=0.25)
    axes.set_xlabel("Speed over the fastest peer (1 = level)")
    axes.set_title(f"attn_dispatch on {results.device}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def save(results: Results, path: Path) -> None:
    chart(results).savefig(path, dpi=130)
