"""Takes over the attention of one layer, whatever its processor. Dynamo traces this module.

The processor stays in place and gets a `StandIn` as its mask. When it hands that on to
`scaled_dot_product_attention`, torch calls the stand-in instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers import _ops, diffusers_private
from attn_dispatch.compat.diffusers._ticket import Ticket, host_integers

_LEADING = ("hidden_states", "encoder_hidden_states", "attention_mask")
"""The first arguments of every attention module."""
_EXPECTED = (
    "A sparsified model needs a processor that hands `attention_mask` unchanged to "
    "`dispatch_attention_fn` or `scaled_dot_product_attention`, as diffusers' own do."
)


class Layer:
    """What an attention module knows of its place."""

    def __init__(self, index: int) -> None:
        # As a number it would be guarded on, and each block compiled by itself.
        self.index = host_integers([index])


class StandIn:
    """It has as much of a tensor as diffusers looks at on the way to SDPA."""

    ndim = 4

    def __init__(self, ticket: Ticket, layer: Layer, mask: Tensor | None, tokens: int) -> None:
        self.ticket, self.layer, self.mask = ticket, layer, mask
        self.shape = (1, 1, 1, tokens)
        self.used = False

    def view(self, *shape: int) -> "StandIn":
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"an attention processor reads `{name}` of its mask. {_EXPECTED}")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        if function is not torch.nn.functional.scaled_dot_product_attention:
            raise InvalidInputError(
                f"an attention processor applies `{function.__name__}` to its mask. {_EXPECTED}"
            )
        return _attention(*args, **(kwargs or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: StandIn,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p or is_causal:
        raise InvalidInputError("sparse attention is neither causal nor has dropout.")
    attn_mask.used = True
    ticket, layer = attn_mask.ticket, attn_mask.layer
    return _ops.attend(ticket.numbers, layer.index, query, key, value, attn_mask.mask, scale)


def _carries_ticket(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Ticket)


def _call(attention: Any, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    carriers = [place for place, value in given.items() if _carries_ticket(value)]
    if not carriers:
        raise InvalidInputError(
            "a layer of a sparsified model was called outside the model, so its canvas is "
            "unknown. Call the model itself, as `model(...)`."
        )
    given[carriers[0]], ticket = given[carriers[0]]
    places = [n if n < len(args) else name for n, name in enumerate(_LEADING)]
    *streams, mask = [given.get(place) for place in places]
    tokens = ticket.ranks * sum([stream.shape[1] for stream in streams if stream is not None])
    given[places[-1]] = stand_in = StandIn(ticket, attention.attn_dispatch_layer, mask, tokens)
    positional = [given[n] for n in range(len(args))]
    out = stock(*positional, **{n: v for n, v in given.items() if isinstance(n, str)})
    if not stand_in.used and not diffusers_private.may_be_skipped(attention):
        name = type(attention.processor).__name__
        raise InvalidInputError(f"{name} ignored its mask, and so ran dense. {_EXPECTED}")
    return out


@functools.cache
def _sparse_class(stock: Any) -> type:
    """A class and not a hook, because code that is already compiled does not notice new hooks."""

    class Sparse(stock):
        attn_dispatch_stock_class = stock

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if self.attn_dispatch_layer is None:
                return super().__call__(*args, **kwargs)
            return _call(self, super().__call__, args, kwargs)

        def prepare_attention_mask(self, mask: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(mask, StandIn):
                return mask
            return super().prepare_attention_mask(mask, *args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _blank, (stock,), self.__getstate__()

    Sparse.__name__ = stock.__name__
    return Sparse


def _blank(stock: type) -> Any:
    return object.__new__(_sparse_class(stock))


def take_over(attention: Any, index: int) -> None:
    attention.attn_dispatch_layer = Layer(index)
    if not hasattr(attention, "attn_dispatch_stock_class"):
        attention.__class__ = _sparse_class(attention.__class__)


def give_back(attention: Any) -> None:
    diffusers_private.restore_backend(attention.processor)
    attention.attn_dispatch_layer = None
    # If something such as FSDP has derived a class from ours, ours stays under it, idle.
    if stock := vars(type(attention)).get("attn_dispatch_stock_class"):
        attention.__class__ = stock
        del attention.attn_dispatch_layer
