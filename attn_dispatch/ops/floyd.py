"""Pivotal attention: the pair (i, k) attends over pivots j."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch import dropout
from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch.ops._formula import softmax


class FloydArgs(NamedTuple):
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

    @property
    def score_shape(self) -> tuple[int, ...]:
        """`[B,H,I,K,J]`."""
        return (*self.q.shape[:4], self.k_ij.shape[3])


def normalize(
    q: Tensor,
    k_ij: Tensor,
    v_ij: Tensor,
    k_jk: Tensor,
    v_jk: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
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
    if softcap is not None and (softcap := checks.number("softcap", softcap)) <= 0:
        raise checks.wrong("softcap", f"is {softcap}", "a positive number", "None turns it off.")
    if not 0 <= (dropout_p := checks.number("dropout_p", dropout_p)) < 1:
        raise checks.wrong("dropout_p", f"is {dropout_p}", "at least 0 and less than 1")
    scale = checks.resolve_scale(scale, q)
    return FloydArgs(q, k_ij, v_ij, k_jk, v_jk, mask, bias, None, softcap, dropout_p, scale)


def scores(args: FloydArgs) -> Tensor:
    s = args.scale * (
        torch.einsum("bhikd,bhijd->bhikj", args.q, args.k_ij)
        + torch.einsum("bhikd,bhjkd->bhikj", args.q, args.k_jk)
    )
    if args.softcap is not None:
        s = args.softcap * torch.tanh(s / args.softcap)
    if args.bias is not None:
        s = s + args.bias.to(s.dtype)
    return s if args.mask is None else s.masked_fill(~args.mask, -math.inf)


def dense(args: FloydArgs) -> tuple[Tensor, Tensor]:
    weights, lse = softmax(scores(args))
    if args.seed is not None:
        keep = dropout.keep_mask(args.seed, args.dropout_p, [range(n) for n in weights.shape])
        weights = weights * keep / (1 - args.dropout_p)
    along_i = torch.einsum("bhikj,bhijd->bhikd", weights, args.v_ij)
    along_k = torch.einsum("bhikj,bhjkd->bhikd", weights, args.v_jk)
    return along_i + along_k, lse


def visible(args: FloydArgs, rows: Tensor) -> Tensor:
    """`rows` number the pairs (i, k) in row-major order."""
    mask = args.q.new_ones((), dtype=torch.bool) if args.mask is None else args.mask
    columns = args.q.shape[3]
    return mask.expand(args.score_shape)[:, :, rows // columns, rows % columns]


def row_max(args: FloydArgs) -> Tensor:
    return torch.nn.functional.pad(scores(args), (0, 1), value=-math.inf).amax(-1)


SPEC = OpSpec(
    name="floyd",
    tensors=(
        *map(TensorArg, ("q", "k_ij", "v_ij", "k_jk", "v_jk")),
        TensorArg("mask", "mask", 5),
        TensorArg("bias", "bias", 5),
        TensorArg("seed", "seed"),
    ),
    normalize=normalize,
    dense=dense,
    visible=visible,
    row_max=row_max,
    flops=lambda args: 8 * math.prod(args.score_shape) * args.q.shape[-1],
    bytes=lambda args: args.q.element_size() * sum(t.numel() for t in (args.q, *args[:5])),
)
