"""Which indices of an axis each rank takes."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from attn_dispatch._contract.tensors import unexpanded


def chunks(whole: range, count: int) -> list[range]:
    """As DTensor shards an axis: equal parts, then a short one, then empty ones."""
    step = -(-len(whole) // count)
    return [whole[part * step : (part + 1) * step] for part in range(count)]


def balanced(whole: range, count: int) -> list[range]:
    """Parts whose lengths differ by one at most."""
    bounds = [len(whole) * part // count for part in range(count + 1)]
    return [whole[start:stop] for start, stop in itertools.pairwise(bounds)]


def key_heads(heads: range, group: int) -> range:
    """The key heads that these query heads read."""
    return range(heads.start // group, -(-heads.stop // group)) if heads else range(0)


def regular_runs(heads: range, group: int) -> list[range]:
    """Cut `heads` so that each run is whole groups or lies within one group, as kernels need."""
    inner = [bound for bound in range(heads.start + 1, heads.stop) if bound % group == 0]
    bounds = [heads.start, heads.stop]
    if inner and heads.start % group:
        bounds.append(inner[0])
    if inner and heads.stop % group:
        bounds.append(inner[-1])
    runs = [range(start, stop) for start, stop in itertools.pairwise(sorted(set(bounds)))]
    return runs or [heads]


def contains(held: range, wanted: range) -> bool:
    return not wanted or (held.start <= wanted.start and wanted.stop <= held.stop)


def within(held: range, wanted: range) -> range:
    """`wanted`, counted from the start of `held`."""
    return range(wanted.start - held.start, wanted.stop - held.start) if wanted else range(0)


def take(tensor: Tensor, axis: int, part: range) -> Tensor:
    """A view of `part`. Taking everything adds no step to the backward."""
    if len(part) == tensor.shape[axis]:
        return tensor
    return tensor.narrow(axis, part.start, len(part))


def resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if place == axis else old for place, old in enumerate(shape)]


def compact(bias: Tensor) -> Tensor:
    """What is worth copying of an expanded bias: all of it only if each entry needs a gradient."""
    return bias if bias.requires_grad and torch.is_grad_enabled() else unexpanded(bias)
