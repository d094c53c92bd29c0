"""`calibrate`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers import _stopwatch
from attn_dispatch.compat.diffusers._attention import Attention
from attn_dispatch.compat.diffusers._models import Architecture, patch_of, transformers_of
from attn_dispatch.compat.diffusers._patterns import Pattern
from attn_dispatch.compat.diffusers._recall_sums import RecallSums
from attn_dispatch.compat.diffusers._schedule import Schedule
from attn_dispatch.compat.diffusers._settings import Settings
from attn_dispatch.compat.diffusers._sparsify import Handle, check_count, check_share
from attn_dispatch.compat.diffusers._tokens import Tokens
from attn_dispatch.compat.diffusers._windows import Triple, as_triple, spelt


class _Calibration(Pattern):
    """Runs dense, and measures."""

    by_timestep = True
    without_it = "is not measured. Pass the pipeline itself to `calibrate`"

    def __init__(self, tile: Triple, samples: int | None, progress: Any) -> None:
        super().__init__(tile)
        self.sums, self.progress = RecallSums(samples), progress
        self.steps: dict[tuple[float, str], int] = {}
        self.tokens: Tokens | None = None
        self.stopwatch = _stopwatch.Stopwatch()
        self.mesh: Any = None

    def row(self, component: str, timestep: float, step: int) -> int:
        self.progress.set_postfix_str(f"step {step + 1}, timestep {timestep:.0f}", refresh=False)
        return self.steps.setdefault((timestep, component), len(self.steps))

    @contextlib.contextmanager
    def around_dense(self, attention: Attention) -> Iterator[None]:
        device, call, layer = attention.qkv[0].device, attention.call, attention.place.layer
        entered = _stopwatch.mark(device)
        self._measure(attention)
        started = _stopwatch.mark(device)
        yield
        places = [(call.router, call.serial, device, n) for n in (layer, layer - 1)]
        self.stopwatch.lap(places[0], places[1], entered, started, _stopwatch.mark(device))
        self.progress.update()

    def _measure(self, attention: Attention) -> None:
        call = attention.call
        if self.tokens is not None and self.tokens.canvas != call.tokens.canvas:
            raise InvalidInputError(
                f"a schedule is for one canvas, but `calibrate` saw {spelt(self.tokens.canvas)} "
                f"and then {spelt(call.tokens.canvas)}."
            )
        attention.first_head()  # It refuses heads of unknown place.
        self.tokens, self.mesh = self.tokens or call.tokens, attention.place.ulysses.mesh
        self.sums.add(attention)

    def _means(self, layers: int) -> Tensor:
        """`[steps,layers,heads,candidates]`. A layer that was skipped takes its nearest step."""
        timesteps, rows = [timestep for timestep, _ in self.steps], []
        means = self.sums.means()
        seen = [[s for s in self.steps.values() if (s, n) in means] for n in range(layers)]
        if not all(seen):
            raise InvalidInputError(
                f"`calibrate` never saw layer {seen.index([])} run. Call the model in its block."
            )
        for step, now in enumerate(timesteps):
            nearest = (min(own, key=lambda s: (abs(timesteps[s] - now), s != step)) for own in seen)
            rows.append(torch.stack([means[s, layer] for layer, s in enumerate(nearest)]))
        shards = [torch.stack(rows)]
        if self.mesh is not None:
            own, shards = shards[0], shards * self.mesh.size()
            dist.all_gather_object(shards, own, self.mesh.get_group())
        return torch.cat(shards, 2)

    def fill(self, schedule: Schedule, architecture: Architecture, recall: float) -> None:
        means = self._means(architecture.layers)
        assert self.tokens is not None
        if spoilt := means.isnan().flatten(2).any(2).nonzero().tolist():
            step, layer = spoilt[0]
            raise InvalidInputError(
                f"queries or keys were not finite in step {step}, layer {layer}."
            )
        steps = sorted(self.steps, key=lambda step: -step[0])
        means = means[[self.steps[step] for step in steps]]
        enough = means >= recall
        enough[..., -1] = True
        cheapest = enough.byte().argmax(-1)
        recalls = means.gather(-1, cheapest[..., None])[..., 0].double().clamp(0, 1)
        schedule.canvas, schedule.other_tokens = self.tokens.canvas, self.tokens.others
        schedule.timesteps, components = zip(*steps, strict=True)
        schedule.components = components if any(components) else None
        schedule.recalls = _by_head(((recalls * 1e4).ceil() / 1e4).tolist(), float)
        schedule.attention_share = self.stopwatch.attention_share()
        schedule.windows = _by_head(cheapest.tolist(), self.sums.candidates.__getitem__)


def _by_head(steps: list[Any], entry: Any) -> Any:
    return tuple(tuple(tuple(map(entry, heads)) for heads in layers) for layers in steps)


@contextlib.contextmanager
def calibrate(
    model: Any,
    *,
    recall: float = 0.9,
    tile: Sequence[int] | None = None,
    samples: int | None = None,
    progress: bool = True,
) -> Iterator[Schedule]:
    """Run the model dense in this block, and find each step's, layer's and head's window.

    The schedule is filled when the block ends. Calls at one timestep are averaged, so several
    prompts may be run. An earlier `sparsify` rests meanwhile.

    Args:
        model, tile: As `sparsify` takes them.
        recall: The share of dense attention's weight that each window must keep.
        samples: How many queries to measure in each call; by default it follows the canvas.
        progress: Whether to show a counter on stderr.
    """
    from tqdm.auto import tqdm

    transformers = transformers_of(model)
    check_share("recall", recall)
    if samples is not None:
        check_count("samples", samples, 1)
    first = transformers[0]
    schedule = Schedule(
        tile=first.kind.tile if tile is None else as_triple("tile", tile), model=first.name
    )
    earlier = [patch for transformer in transformers if (patch := patch_of(transformer.module))]
    with tqdm(desc="Calibrating", unit=" layers", disable=not progress) as counter:
        calibration = _Calibration(schedule.tile, samples, counter)
        handle = Handle(transformers, Settings(calibration))
        try:
            yield schedule
        finally:
            handle.remove()
            for patch in earlier:
                if patch_of(patch.model) is None and not patch.retired:
                    patch.install()
    calibration.fill(schedule, first.architecture, recall)
