"""Dense attention's weights for a sample of the queries, a few heads at a time."""

import functools
import itertools
import math
import random
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_dispatch.patterns import _inputs
from attn_dispatch.plugin import device_constant


@functools.lru_cache(maxsize=64)
def _one_from_each_run(length: int, count: int, seed: int) -> tuple[int, ...]:
    # An even stride could fall in step with the canvas, and see one column only.
    draw = random.Random(seed).random
    return tuple(min(int((run + draw()) * length / count), length - 1) for run in range(count))


def sampled_rows(q: Tensor, samples: int | None, seed: int) -> Tensor:
    """The numbers of `samples` queries, spread over the sequence; or of all."""
    if samples is not None:
        _inputs.check_count("samples", samples)
    if not _inputs.is_integer(seed):
        raise _inputs.wrong("seed", f"is {seed!r}", "an integer")
    if samples is None or samples >= q.shape[2]:
        return torch.arange(q.shape[2], device=q.device)
    return device_constant(_one_from_each_run(q.shape[2], int(samples), int(seed)), q.device).long()


def in_parts(rows: Tensor, scores_per_row: int) -> tuple[Tensor, ...]:
    return rows.split(max(1, _inputs.most_scores(rows.device) // max(1, scores_per_row)))


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """In at least fp32, since a 16-bit score may overflow, and moves its weight by percents."""
    nvidia = (
        q.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(q.device)[0] >= 8
    )
    dtype = _inputs.score_dtype(q, k, scale)
    if nvidia and q.dtype == k.dtype and q.itemsize == 2 and dtype == torch.float32:
        return torch.bmm(q, k, out_dtype=dtype).mul_(scale)
    return (q.to(dtype) * scale) @ k.to(dtype)


def dense_weights(
    q: Tensor, k: Tensor, rows: Tensor, scale: float, padding: Tensor | None, first_padded: int = 0
) -> Iterator[tuple[int, slice, Tensor]]:
    """A batch row, some of its heads, and their softmax weights `[heads,rows,keys]`.

    `padding` is `[B,n]`, True for those of the `n` keys from `first_padded` that do not count.
    """
    group, keys = q.shape[1] // k.shape[1], k.shape[2]
    step = max(1, _inputs.most_scores(q.device) // (group * max(len(rows), q.shape[3]) * keys))
    queries, k = q.detach()[:, :, rows], k.detach()
    for batch, first in itertools.product(range(len(q)), range(0, k.shape[1], step)):
        heads = slice(first * group, (first + step) * group)
        grouped = queries[batch, heads].reshape(-1, group * len(rows), q.shape[3])
        with _inputs.without_autocast(q.device):
            scores = _scores(grouped, k[batch, first : first + step].mT, scale)
        if padding is not None:
            scores.narrow(2, first_padded, padding.shape[1]).masked_fill_(padding[batch], -math.inf)
        scores = scores.softmax(-1)
        yield batch, heads, scores.view(-1, len(rows), keys)


def text_padding(text_len: Tensor | None, text_tokens: int, batch: int) -> Tensor | None:
    """`[B,text_tokens]`, True past `text_len`."""
    if text_len is None:
        return None
    places = torch.arange(text_tokens, device=text_len.device)
    return (places >= text_len.view(-1, 1)).expand(batch, -1)
