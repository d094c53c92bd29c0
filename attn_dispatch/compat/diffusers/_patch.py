"""Everything that is changed on a model, and its undoing. Dynamo traces the hooks."""

import inspect
from typing import Any

import torch

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers import _layer, _ops, diffusers_private
from attn_dispatch.compat.diffusers._models import MODELS, Transformer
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
        self.pending: Ticket | None = None
        """Between the start of a call and its rotary embedding."""
        self.retired = False
        """Removed by the user, and not just replaced."""

    def install(self) -> None:
        if (earlier := patch_of(self.model)) is not None:
            earlier.remove()
        self.hooks = [self.model.register_forward_pre_hook(self._begin, with_kwargs=True)]
        if rope := MODELS[self.name].rope:
            self.hooks.append(getattr(self.model, rope).register_forward_hook(self._attach))
        for index, attention in enumerate(self.attentions):
            _layer.take_over(attention, index)
        self.model.attn_dispatch_patch = self

    def remove(self) -> None:
        if patch_of(self.model) is not self:
            return
        for hook in self.hooks:
            hook.remove()
        for attention in self.attentions:
            _layer.give_back(attention)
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
            self.pending = ticket
            return None
        rotary, place = (inputs.get(_ROTARY_INPUT), ticket), self.parameters.index(_ROTARY_INPUT)
        if place < len(args):
            return (*args[:place], rotary, *args[place + 1 :]), kwargs
        return args, {**kwargs, _ROTARY_INPUT: rotary}

    def _attach(self, rope: Any, args: Any, rotary: Any) -> Any:
        ticket, self.pending = self.pending, None
        return rotary if ticket is None else (rotary, ticket)


def patch_of(model: Any) -> Patch | None:
    return vars(model).get("attn_dispatch_patch")
