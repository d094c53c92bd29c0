"""Follows the calls of one model, and decides what each layer does in them."""

import itertools
import math
import weakref
from typing import Any

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers import diffusers_private
from attn_dispatch.compat.diffusers._attention import Attention, Place
from attn_dispatch.compat.diffusers._memo import CallMemo
from attn_dispatch.compat.diffusers._models import Transformer
from attn_dispatch.compat.diffusers._settings import LayerCounts, Settings
from attn_dispatch.compat.diffusers._siblings import Seat, seat_of
from attn_dispatch.compat.diffusers._ticket import Call, host_integers
from attn_dispatch.compat.diffusers._tokens import Tokens, from_positions

_routers: "weakref.WeakValueDictionary[int, Router]" = weakref.WeakValueDictionary()
_keys = itertools.count()
_autograd = ModuleTracker()


def router_for(key: int) -> "Router":
    if (router := _routers.get(key)) is None:
        raise RuntimeError("the model was sparsified anew or restored since this call's forward.")
    return router


class Router:
    def __init__(self, transformer: Transformer, settings: Settings) -> None:
        self.transformer, self.settings = transformer, settings
        layers = transformer.layers()
        self.attentions = list(layers.values())
        self.heads = transformer.architecture.heads
        prefix = f"{transformer.component}." if transformer.component else ""
        self.counts = [LayerCounts(prefix + name) for name in layers]
        self._seat = Seat(transformer.component) if transformer.component else None
        self._enrol()

    def _enrol(self) -> None:
        self._number, self._calls, self._memo = next(_keys), 0, CallMemo()
        self.key = host_integers([self._number])
        _routers[self._number] = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memo": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model gets a router of its own."""
        vars(self).update(state)
        self._enrol()

    def begin(self, timestep: Tensor, found: Any, text: int, gradients: bool) -> Call:
        """`found` is the canvas, or the tokens' positions."""
        diffusers_private.ulysses(self.transformer.module)  # It refuses ring attention.
        if isinstance(found, Tensor):
            tokens = from_positions(found, self.transformer.kind.is_image)._replace(text=text)
        else:
            tokens = Tokens((int(found[0]), int(found[1]), int(found[2])), text)
        settings, row, dense = self.settings, 0, False
        settings.pattern.notice(tokens)
        component = self._component()
        if settings.dense_steps or settings.pattern.by_timestep:
            now = self._read(timestep)
            step = self._step(now)
            row = settings.pattern.row(component, now, step)
            dense = step < settings.dense_steps
        self._calls += 1
        self._memo.begin(self._calls)
        return Call(self._number, self._calls, row, dense, gradients, tokens)

    def _component(self) -> str:
        if self._seat is None:
            self._seat, pattern = seat_of(self.transformer.module), self.settings.pattern
            if self._seat and self._seat.left_out:
                pattern.note(
                    f"The pipeline's `{self._seat.left_out}` runs some of the steps, and "
                    f"{pattern.without_it}."
                )
        return self._seat.component if self._seat else ""

    def _step(self, now: float) -> int:
        settings = self.settings
        if not _autograd.is_bw:
            return settings.clock.advance(now)
        # A checkpoint around the whole model repeats a run's calls, from the last to the first.
        step = settings.clock.step_at(now)
        if step is None and (settings.dense_steps or settings.pattern.counts_steps):
            raise InvalidInputError(
                f"a checkpoint recomputes the call at timestep {now:g} after another run has "
                "begun, so its step is unknown. Run the backward first, or checkpoint the blocks "
                "with `enable_gradient_checkpointing`."
            )
        return step or 0

    def _read(self, timestep: Tensor) -> float:
        """The largest, since tokens that hold a conditioning image have a lower one."""
        if not timestep.numel():
            raise InvalidInputError("`timestep` is empty, so the step is unknown.")
        by_row = timestep.flatten(1).amax(1) if timestep.ndim > 1 else timestep.flatten()
        values = by_row.tolist()
        if not all(map(math.isfinite, values)):
            raise InvalidInputError(f"`timestep` holds {values}; expected finite numbers.")
        if self.settings.dense_steps and len(set(values)) > 1:
            raise InvalidInputError(
                "`dense_steps` counts the steps of a sampling run, but this batch has several "
                "timesteps, as in training. Leave it out."
            )
        return float(max(values) * self.transformer.kind.timestep_scale)

    def layer_call(self, call: Call, layer: int, *inputs: Any) -> Attention:
        """`inputs` are q, k, v, the mask and the scale."""
        place = Place(
            self.transformer.name,
            layer,
            self.heads,
            diffusers_private.ulysses(self.transformer.module),
            diffusers_private.dense_backend(self.attentions[layer].processor),
            self.counts[layer],
        )
        return Attention(self.settings, call, place, self._memo, *inputs)
