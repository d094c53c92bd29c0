"""torch_npu's fused Floyd attention on the `floyd` op, for any device and size."""

import torch
from torch import Tensor

import attn_dispatch as ad

__all__ = ["npu_fused_floyd_attention", "npu_fused_floyd_attention_backward"]

# The NPU stores each row statistic in eight equal lanes.
_LANES = 8


def npu_fused_floyd_attention(
    query_ik: Tensor,
    key_ij: Tensor,
    value_ij: Tensor,
    key_jk: Tensor,
    value_jk: Tensor,
    *,
    atten_mask: Tensor | None = None,
    scale_value: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(softmax_max, softmax_sum, out)`. Autograd flows through `out` only.

    `atten_mask` is bool or uint8 with True = drop, and 5-D: `[B,1,I,1,J]` or any other shape that
    broadcasts to `[B,H,I,K,J]`. The statistics are `[B,H,I,K,8]`, over scaled and masked scores.
    A fully masked row has output 0, maximum `-inf` and sum 0.
    """
    tensors = (query_ik, key_ij, value_ij, key_jk, value_jk)
    out, row_max, row_sum = ad.floyd(
        *tensors, mask=_kept(atten_mask), scale=scale_value, return_stats=True
    )
    return _in_lanes(row_max), _in_lanes(row_sum), out


def npu_fused_floyd_attention_backward(
    grad_output: Tensor,
    query_ik: Tensor,
    key_ij: Tensor,
    value_ij: Tensor,
    key_jk: Tensor,
    value_jk: Tensor,
    attention_out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    *,
    atten_mask: Tensor | None = None,
    scale_value: float = 1.0,
) -> tuple[Tensor, ...]:
    """The gradients of `query_ik`, `key_ij`, `value_ij`, `key_jk` and `value_jk`."""
    expected = [*query_ik.shape[:-1], _LANES]
    for name, statistic in (("softmax_max", softmax_max), ("softmax_sum", softmax_sum)):
        if list(statistic.shape) != expected:
            raise ad.InvalidInputError(
                f"`{name}` has shape {list(statistic.shape)}; expected {expected}. The forward "
                "returns its output last, but the backward takes it before the statistics."
            )
    tensors = (query_ik, key_ij, value_ij, key_jk, value_jk)
    return ad.backward(
        "floyd",
        grad_output,
        *tensors,
        out=attention_out,
        lse=softmax_max[..., 0] + softmax_sum[..., 0].log(),
        mask=_kept(atten_mask),
        scale=scale_value,
    )


def _kept(atten_mask: Tensor | None) -> Tensor | None:
    if atten_mask is None:
        return None
    # Broadcasting would silently read a [B,I,J] mask as [I,K,J].
    if atten_mask.dtype not in (torch.bool, torch.uint8) or atten_mask.ndim != 5:
        raise ad.InvalidInputError(
            f"`atten_mask` is {atten_mask.dtype} of shape {list(atten_mask.shape)}; "
            "expected bool or uint8 with True = drop, and five axes such as [B,1,I,1,J]."
        )
    return atten_mask.logical_not()


def _in_lanes(statistic: Tensor) -> Tensor:
    return statistic.unsqueeze(-1).expand(*statistic.shape, _LANES).contiguous()
