"""Checks a contender against the plain formula in fp64, on sampled queries.

The full formula fits no card at these sizes. An upstream gradient that is zero away from the
samples makes every gradient computable from the samples alone, so gradients are checked whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.approximation import Quantization
from attn_dispatch._contract.tensors import is_quantized
from attn_dispatch.bench.peers.base import Runner, reordered
from attn_dispatch.bench.shapes import Inputs, Shape
from attn_dispatch.ops import floyd
from attn_dispatch.testing._accuracy import Expected, assert_accurate
from attn_dispatch.testing._quantization import quantization_bounds

SAMPLED_QUERIES = 49

# Relative error, in norm. These catch a different function, not a lost bit: the peers are held to
# them too, and the conformance suite is what bounds our own rounding.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 1e-4}
# For a contender that multiplies in 8 bits and states no formats. All in e4m3 errs by about 0.055.
UNSTATED_8_BITS = 0.1


class WrongResultError(Exception):
    pass


def _pick(count: int, size: int, device: torch.device) -> Tensor:
    """About `count` indices below `size`, with both ends."""
    drawn = torch.randint(size, (count - 2,), generator=torch.Generator().manual_seed(size))
    return torch.cat([drawn, torch.tensor([0, size - 1])]).unique().to(device)


def _floyd_sample(args: floyd.FloydArgs, batch: int, head: int) -> tuple[Tensor, Tensor]:
    """Some rows and columns of a floyd problem are a smaller floyd problem."""
    i, k = (_pick(math.isqrt(SAMPLED_QUERIES), size, args.q.device) for size in args.q.shape[2:4])
    q, k_ij, v_ij, k_jk, v_jk = (tensor[batch, head][None, None] for tensor in args[:5])
    parts = (q[:, :, i][:, :, :, k], k_ij[:, :, i], v_ij[:, :, i], k_jk[..., k, :], v_jk[..., k, :])
    rows = (i[:, None] * args.q.shape[3] + k).flatten()
    seen = floyd.visible(args, rows)[batch, head].unflatten(0, (len(i), len(k)))
    bias = None if args.bias is None else args.bias[0, head, i].double()
    sample = floyd.normalize(*(part.double() for part in parts), mask=seen, bias=bias)
    return rows, floyd.dense(sample)[0].flatten(0, -2)


def _one_head(args: Any, batch: int, head: int) -> Any:
    """In fp64."""
    given = {name: value for name, value in args._asdict().items() if value is not None}
    kv_head = head // (args.q.shape[1] // args.k.shape[1])
    slabs = slice(None) if "page_table" in given else slice(batch, batch + 1)
    own = {name: given[name][slabs, kv_head, None] for name in ("k", "v")}
    own = {name: cache if is_quantized(cache) else cache.double() for name, cache in own.items()}
    for name in given.keys() & {"k_scale", "v_scale"}:
        own[name] = given[name][kv_head, None]
    if "bias" in given:
        own["bias"] = args.bias[:, head, None].double()
    own["q"] = args.q[batch, head][None, None].double()
    for name in given.keys() & {"kv_lens", "page_table"}:
        own[name] = given[name][batch, None]
    for name in given.keys() & {"rel_bias", "global_bias", "sinks"}:
        own[name] = given[name][head, None].double()
    if "block_mask" in given:
        own["block_mask"] = args.block_mask[batch, head][None, None]
    if isinstance(given.get("window"), tuple):
        own["window"] = args.window[head : head + 1]
    return args._replace(**own)


def _sample(shape: Shape, args: Any, batch: int, head: int) -> tuple[Tensor, Tensor]:
    """Some queries of one head, as flat indices, and their exact outputs."""
    if isinstance(args, floyd.FloydArgs):
        return _floyd_sample(args, batch, head)
    rows = _pick(SAMPLED_QUERIES, args.q.shape[2], args.q.device)
    dense: Any = shape.spec.dense
    return rows, dense(_one_head(args, batch, head), rows)[0][0, 0]


def _check_stated(rule: Quantization, head: Any, rows: Tensor, got: Tensor, exact: Tensor) -> None:
    """The conformance suite's rule, on the sampled queries of one head."""
    bounds = quantization_bounds(rule, head, rows)
    # The exact result, rounded, stands in for the plain formula, which only makes it stricter.
    exact = exact[None, None]
    expected = Expected(
        exact, exact.to(got.dtype), None, got.dtype, 0, bounds.out, bounds.typical_out
    )
    try:
        assert_accurate("out", got[None, None], expected)
    except AssertionError as error:
        raise WrongResultError(str(error)) from None


def _relative_error(got: Tensor, expected: Tensor) -> float:
    norm = torch.linalg.vector_norm
    error = norm(got - expected, dtype=torch.float32) / norm(expected, dtype=torch.float32)
    return float(error.nan_to_num(math.inf, math.inf))


def check_replay(replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    """A graph that missed some of its step's work would only look fast."""
    for got, expected in zip(replayed, eager, strict=True):
        if (error := _relative_error(got, expected)) > TOLERANCE[got.dtype]:
            raise WrongResultError(f"a replay differs from the eager step by {error:.3g}")


def check(shape: Shape, inputs: Inputs, runner: Runner, *, gradients: bool) -> float:
    """Runs `runner` once and returns its largest error, or raises `WrongResultError`."""
    out, args = runner.forward(), shape.spec.normalize(**inputs)
    batches, heads = out.shape[:2]
    places = sorted({(0, 0), (batches // 2, heads // 2), (batches - 1, heads - 1)})
    samples = [_sample(shape, args, *place) for place in places]
    rows = samples[0][0] if runner.order is None else runner.order.argsort()[samples[0][0]]
    got = torch.stack([out[place].flatten(0, -2)[rows] for place in places])
    expected = torch.stack([exact for _, exact in samples])
    errors = {"out": _relative_error(got.detach().float(), expected.detach().float())}
    if runner.error_rule is not None:
        for place, (picked, exact), own in zip(places, samples, got, strict=True):
            _check_stated(runner.error_rule, _one_head(args, *place), picked, own, exact)
        return errors["out"]
    if gradients:
        leaves = shape.leaves(inputs)
        upstream = torch.randn(got.shape, generator=torch.Generator().manual_seed(1)).to(got)
        grads = torch.autograd.grad(got, runner.leaves or list(leaves.values()), upstream)
        wanted = torch.autograd.grad(expected, list(leaves.values()), upstream.double())
        for name, grad, want in zip(leaves, grads, wanted, strict=True):
            moved = want if runner.order is None else reordered(want, runner.order)
            errors[f"d{name}"] = _relative_error(grad, moved)

    # Each contender draws its own dropout pattern, which shows as noise of a known size.
    dropout = inputs.get("dropout_p", 0.0)
    noise = math.sqrt(dropout / (1 - dropout))
    tolerance = UNSTATED_8_BITS if runner.approximate else TOLERANCE[got.dtype]
    least, most = noise / 2, 2 * noise + tolerance
    for name, error in errors.items():
        if not least <= error <= most:
            raise WrongResultError(
                f"{name} has relative error {error:.3g}, outside {least:.3g} to {most:.3g}"
            )
    return max(errors.values())
