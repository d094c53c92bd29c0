"""Pivotal attention: the pair (i, k) attends over pivots j."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch import dropout
from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch.ops._formula import capped, softmax


class FloydArgs(NamedTuple):
    """The arguments of `floyd` as a kernel gets them."""

    q: Tensor
    k_ij: Tensor
    v_ij: Tensor
    k_jk: Tensor
    v_jk: Tensor
    mask: Tensor | None
    """5-D, broadcasting to `[B,H,I,K,J]`, as `bias` does."""
    bias: Tensor | None
    seed: Tensor | None
    """int64 `[1]`, present when `dropout_p` is not 0."""
    softcap: float | None
    dropout_p: float
    scale: float
    lengths: Tensor | None = None
    """int32 or int64 `[B]`, of any stride. An i, j or k at or past it is padding. Its values are
    not checked: a kernel clamps them to each axis."""

    @property
    def score_shape(self) -> tuple[int, ...]:
        """`[B,H,I,K,J]`."""
        return (*self.q.shape[:4], self.k_ij.shape[3])

    def padding(self, rows: int, columns: int) -> Tensor:
        """Which pairs of a tensor `[B,H,rows,columns,...]` are padding: `[B,1,rows,columns,1]`."""
        assert self.lengths is not None
        first, second = (torch.arange(n, device=self.lengths.device) for n in (rows, columns))
        later = torch.maximum(first[:, None], second)
        return later[..., None] >= self.lengths.view(-1, 1, 1, 1, 1)

    def cleared(self, pairs: Tensor) -> Tensor:
        """A 5-D tensor with 0 in its padding, where it or its gradient may hold NaN."""
        if self.lengths is None:
            return pairs
        return pairs.masked_fill(self.padding(*pairs.shape[2:4]), 0)


def normalize(
    q: Tensor,
    k_ij: Tensor,
    v_ij: Tensor,
    k_jk: Tensor,
    v_jk: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> FloydArgs:
    checks.expect_rank("q", q, "[B,H,I,K,D]")
    checks.expect_rank("k_ij", k_ij, "[B,H,I,J,D]")
    batch, heads, rows, columns, head_size = q.shape
    pivots = k_ij.shape[3]
    order = "The order is q, k_ij, v_ij, k_jk, v_jk."
    for name, tensor in (("k_ij", k_ij), ("v_ij", v_ij)):
        shape = (batch, heads, rows, pivots, head_size)
        checks.expect_shape(name, tensor, "[B,H,I,J,D]", shape, order)
    for name, tensor in (("k_jk", k_jk), ("v_jk", v_jk)):
        shape = (batch, heads, pivots, columns, head_size)
        checks.expect_shape(name, tensor, "[B,H,J,K,D]", shape, order)
    scores = [batch, heads, rows, columns, pivots]
    for name, term in (("mask", mask), ("bias", bias)):
        if term is not None and not checks.broadcasts(term.shape, scores):
            expected = f"one that broadcasts to [B,H,I,K,J] = {scores}"
            raise checks.wrong_shape(name, term, expected, "The pivot axis J comes last.")
    if lengths is not None:
        checks.expect_shape("lengths", lengths, "[B]", (batch,), "Give one node count per graph.")
    softcap = checks.resolve_softcap(softcap)
    if not 0 <= (dropout_p := checks.number("dropout_p", dropout_p)) < 1:
        raise checks.wrong("dropout_p", f"is {dropout_p}", "at least 0 and less than 1")
    scale = checks.resolve_scale(scale, q)
    tensors = q, k_ij, v_ij, k_jk, v_jk, mask, bias
    return FloydArgs(*tensors, None, softcap, dropout_p, scale, lengths)


def check_values(args: FloydArgs, names: Collection[str]) -> None:
    assert args.lengths is not None
    checks.check_range("lengths", args.lengths, max(args.score_shape[2:]), "the number of nodes")


def scores(args: FloydArgs) -> Tensor:
    q, k_ij, k_jk = (args.cleared(pairs) for pairs in (args.q, args.k_ij, args.k_jk))
    s = torch.einsum("bhikd,bhijd->bhikj", q, k_ij) + torch.einsum("bhikd,bhjkd->bhikj", q, k_jk)
    s = capped(args.scale * s, args.softcap)
    if args.bias is not None:
        s = s + args.bias.to(s.dtype)
    if args.lengths is not None:
        rows, columns, pivots = args.score_shape[2:]
        s = s.masked_fill(args.padding(rows, columns) | args.padding(1, pivots).mT, -math.inf)
    return s if args.mask is None else s.masked_fill(~args.mask, -math.inf)


def dense(args: FloydArgs) -> tuple[Tensor, Tensor]:
    weights, lse = softmax(scores(args))
    if args.seed is not None:
        keep = dropout.keep_mask(args.seed, args.dropout_p, [range(n) for n in weights.shape])
        weights = weights * keep / (1 - args.dropout_p)
    along_i = torch.einsum("bhikj,bhijd->bhikd", weights, args.cleared(args.v_ij))
    along_k = torch.einsum("bhikj,bhjkd->bhikd", weights, args.cleared(args.v_jk))
    return args.cleared(along_i + along_k), lse


def visible(args: FloydArgs, rows: Tensor) -> Tensor:
    """`rows` number the pairs (i, k) in row-major order."""
    mask = args.q.new_ones((), dtype=torch.bool) if args.mask is None else args.mask
    columns = args.q.shape[3]
    seen = mask.expand(args.score_shape)[:, :, rows // columns, rows % columns]
    if args.lengths is None:
        return seen
    pivots = torch.arange(args.k_ij.shape[3], device=rows.device)
    latest = torch.maximum(torch.maximum(rows // columns, rows % columns)[:, None], pivots)
    return seen & (latest < args.lengths.view(-1, 1, 1, 1))


def row_max(args: FloydArgs) -> Tensor:
    return torch.nn.functional.pad(scores(args), (0, 1), value=-math.inf).amax(-1)


def _graph_sizes(args: FloydArgs) -> list[tuple[int, ...]]:
    """Each graph's I, K and J without its padding."""
    batch, _, *axes = args.score_shape
    lengths = [max(axes)] * batch if args.lengths is None else args.lengths.tolist()
    return [tuple(min(max(length, 0), size) for size in axes) for length in lengths]


def flops(args: FloydArgs) -> int:
    return 8 * args.q.shape[1] * args.q.shape[4] * sum(map(math.prod, _graph_sizes(args)))


def moved_bytes(args: FloydArgs) -> int:
    pairs = sum(i * k + 2 * j * (i + k) for i, k, j in _graph_sizes(args))
    return args.q.element_size() * (args.q.numel() + args.q.shape[1] * args.q.shape[4] * pairs)


SPEC = OpSpec(
    name="floyd",
    tensors=(
        *map(TensorArg, ("q", "k_ij", "v_ij", "k_jk", "v_jk")),
        TensorArg("mask", "mask", 5),
        TensorArg("bias", "bias", 5),
        TensorArg("seed", "seed"),
        TensorArg("lengths", "index"),
    ),
    normalize=normalize,
    check_values=check_values,
    dense=dense,
    visible=visible,
    row_max=row_max,
    flops=flops,
    bytes=moved_bytes,
)
