"""Combines attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.tensors import accumulation_dtype, is_quantized
from attn_dispatch.ops._formula import softmax


def _validate(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, list | tuple) or not parts:
            raise checks.wrong(name, f"is {checks.shown(parts)}", "a list of one or more tensors")
        for place, part in enumerate(parts):
            label = f"{name}[{place}]"
            if not isinstance(part, Tensor) or not part.is_floating_point():
                raise checks.wrong(label, f"is {checks.shown(part)}", "a floating-point tensor")
            if is_quantized(part):
                raise checks.wrong(label, f"has dtype {part.dtype}", "one of at least 16 bits")
            if name == "outs":
                checks.expect_shape(label, part, "that of `outs[0]`", outs[0].shape)
            else:
                checks.expect_shape(label, part, "`out.shape[:-1]`", outs[0].shape[:-1])
            if (part.dtype, part.device) != (parts[0].dtype, outs[0].device):
                came = f"is {part.dtype} on {part.device}"
                raise checks.wrong(label, came, f"{parts[0].dtype} on {outs[0].device}")
    if len(outs) != len(lses):
        raise checks.wrong(
            "lses", f"has {len(lses)} tensors", f"one for each of {len(outs)} outputs"
        )


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and LSE of attention over the union of the parts' keys. Differentiable.

    The parts share their queries and have disjoint keys. A part whose LSE is `-inf` adds nothing.
    """
    _validate(outs, lses)
    dtype = accumulation_dtype(outs[0].dtype)
    weights, lse = softmax(torch.stack([part.to(dtype) for part in lses], -1))
    total = torch.zeros_like(outs[0], dtype=dtype)
    for place, out in enumerate(outs):
        weight = weights[..., place, None]
        total = total + weight * out.masked_fill(weight == 0, 0)
    return total.to(outs[0].dtype), lse
