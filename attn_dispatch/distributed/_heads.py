"""Moves between sets of heads: by slicing on one rank, and by all-to-all among several."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attn_dispatch.distributed._exchange import Pieces, exchange
from attn_dispatch.distributed._layout import Layout
from attn_dispatch.distributed._ranges import balanced, chunks, key_heads, take, within

_HEADS, _TOKENS = 1, 2


def _part(layout: Layout, letter: str, held: range, wanted: range) -> range:
    """Where the query heads `wanted`, or their key heads, lie among those of `held`."""
    if letter == "g":
        held, wanted = key_heads(held, layout.group), key_heads(wanted, layout.group)
    return within(held, wanted)


def select(
    layout: Layout, local: Mapping[str, Any], held: range, wanted: range, skip: Collection[str] = ()
) -> dict[str, Any]:
    """The arguments for the query heads `wanted`, from those for `held`."""
    selected = dict(local)
    for name, argument in layout.arguments.items():
        for axis, letter in enumerate(argument.axes):
            if letter in "hg" and name not in skip:
                selected[name] = take(local[name], axis, _part(layout, letter, held, wanted))
    for name in layout.op_axes.per_head_options:
        selected[name] = getattr(layout.whole.problem.args, name)[wanted.start : wanted.stop]
    return selected


class Ulysses:
    """Trades a share of the tokens with all heads for all tokens with a share of the heads."""

    def __init__(self, layout: Layout, mesh: DeviceMesh, dim: int) -> None:
        self.layout, self.group = layout, mesh.get_group(dim)
        self.held = layout.share("h")
        self.shares = balanced(self.held, self.group.size())
        self.heads = self.shares[self.group.rank()]

    def _pieces(self, name: str) -> tuple[Pieces, Pieces]:
        argument = self.layout.arguments[name]
        heads = [_part(self.layout, argument.axes[_HEADS], self.held, s) for s in self.shares]
        tokens = chunks(range(argument.shape[_TOKENS]), self.group.size())
        return Pieces(_HEADS, heads), Pieces(_TOKENS, tokens)

    def to_heads(self, local: Mapping[str, Any]) -> dict[str, Any]:
        traded = {
            name: exchange(local[name], self.group, *self._pieces(name))
            for name, argument in self.layout.arguments.items()
            if argument.exchanged_on() is not None
        }
        return select(self.layout, local, self.held, self.heads, skip=traded) | traded

    def to_tokens(self, result: Tensor) -> Tensor:
        heads, tokens = self._pieces("q")
        return exchange(result, self.group, tokens, heads)
