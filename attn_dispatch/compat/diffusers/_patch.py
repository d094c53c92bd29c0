"""Everything that is changed on a model, and its undoing. Dynamo traces the hooks."""

import inspect
import threading
from typing import Any

import torch

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers import _layer, _ops, diffusers_private
from attn_dispatch.compat.diffusers._models import MODELS, Transformer, patch_of
from attn_dispatch.compat.diffusers._router import Router
from attn_dispatch.compat.diffusers._ticket import Ticket

_ROTARY_INPUT = "image_rotary_emb"


def _parameters(model_class: Any) -> tuple[str, ...]:
    """Those of `forward`, past any subclass that only hands its arguments on."""
    forwards = [base.forward for base in model_class.__mro__ if "forward" in vars(base)]
    signatures = (tuple(inspect.signature(forward).parameters)[1:] for forward in forwards)
    return next(names for names in signatures if "timestep" in names)


class Patch:
    def __init__(self, transformer: Transformer, router: Router) -> None:
        self.model: Any = transformer.module
        self.name, self.router = transformer.name, router
        self.attentions = list(transformer.layers().values())
        self.parameters = _parameters(type(self.model))
        self.hooks: list[Any] = []
        self.processors: list[Any] = []
        """Those at installation, which may be swapped out and come back after `remove`."""
        self.pending = threading.local()
        """Its `ticket` is that of a call between its start and its rotary embedding."""
        self.retired = False
        """Removed by the user, and not just replaced."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "pending": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, pending=threading.local())

    def install(self) -> None:
        if (earlier := patch_of(self.model)) is not None:
            earlier.remove()
        self.hooks = [self.model.register_forward_pre_hook(self._begin, with_kwargs=True)]
        if rope := MODELS[self.name].rope:
            self.hooks.append(getattr(self.model, rope).register_forward_hook(self._attach))
        for index, attention in enumerate(self.attentions):
            _layer.take_over(attention, index)
        self.processors = [attention.processor for attention in self.attentions]
        for processor in self.processors:  # Left to the first call, it would be compiled twice.
            diffusers_private.use_sdpa(processor)
        self.model.attn_dispatch_patch = self

    def remove(self) -> None:
        if patch_of(self.model) is not self:
            return
        for hook in self.hooks:
            hook.remove()
        for attention in self.attentions:
            _layer.give_back(attention)
        for processor in self.processors:
            diffusers_private.restore_backend(processor)
        del self.model.attn_dispatch_patch

    def _begin(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = MODELS[self.name]
        inputs = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        try:
            found, timestep = kind.canvas(model.config, inputs), inputs["timestep"]
            text = 0 if kind.text == "apart" else inputs["encoder_hidden_states"].shape[1]
        except (KeyError, AttributeError) as error:
            raise InvalidInputError(
                f"the canvas of this {self.name} call is unknown: an input is missing ({error})."
            ) from None
        # Checked in every call, since processors and their backends may be set at any time.
        for attention in self.attentions:
            diffusers_private.use_sdpa(attention.processor)
        numbers = _ops.begin(self.router.key, torch.as_tensor(timestep), found, text)
        ticket = Ticket(numbers, diffusers_private.ulysses_degree(model), self.router)
        if kind.rope:
            self.pending.ticket = ticket
            return None
        rotary, place = (inputs.get(_ROTARY_INPUT), ticket), self.parameters.index(_ROTARY_INPUT)
        if place < len(args):
            return (*args[:place], rotary, *args[place + 1 :]), kwargs
        return args, {**kwargs, _ROTARY_INPUT: rotary}

    def _attach(self, rope: Any, args: Any, rotary: Any) -> Any:
        ticket, self.pending.ticket = getattr(self.pending, "ticket", None), None
        return rotary if ticket is None else (rotary, ticket)
