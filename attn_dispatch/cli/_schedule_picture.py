"""The figure of `attn-dispatch show` for a diffusers schedule."""

import dataclasses
import statistics
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attn_dispatch.compat.diffusers import Schedule


def _one_head(table: Any, head: int) -> Any:
    return table and tuple(tuple(heads[head : head + 1] for heads in step) for step in table)


def draw(schedule: Schedule, head: int | None) -> Figure:
    if head is not None:
        windows, recalls = _one_head(schedule.windows, head), _one_head(schedule.recalls, head)
        schedule = dataclasses.replace(schedule, windows=windows, recalls=recalls)
    tables = {f"density, {schedule.density:.0%} on average": (schedule.densities(), "Blues", 0.0)}
    if schedule.recalls:
        means = [list(map(statistics.fmean, step)) for step in schedule.recalls]
        lowest = min(0.99, *map(min, means))
        tables[f"recall, {schedule.recall:.3f} on average"] = (means, "Greens", lowest)

    figure = Figure(figsize=(5 * len(tables), 4), layout="constrained")
    heads = "mean of the heads" if head is None else f"head {head}"
    figure.suptitle(f"{schedule.model or 'schedule'}: {heads}", parse_math=False)
    panels = figure.subplots(1, len(tables), squeeze=False)[0]
    for panel, (title, (by_step, colours, lowest)) in zip(panels, tables.items(), strict=True):
        by_layer = list(zip(*by_step, strict=True))
        image = panel.imshow(
            by_layer, cmap=colours, vmin=lowest, vmax=1, aspect="auto", interpolation="nearest"
        )
        figure.colorbar(image, ax=panel)
        panel.set(xlabel="step", ylabel="layer", title=title)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return figure
