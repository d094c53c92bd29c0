"""Cases that every op gets: layouts, head sizes, magnitudes and the forms of the gradient."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.case import Case, Maker

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
_VALUES = ("q", "k", "v", "k_ij", "v_ij", "k_jk", "v_jk")


def heads_inside(tensor: Tensor) -> Tensor:
    """The layout of a projection's output: `[B,S,H,D]` in memory."""
    return tensor.movedim(1, -2).contiguous().movedim(-2, 1)


def offset_by_one(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def channels_outside(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT


def repeated_head(tensor: Tensor) -> Tensor:
    """The first head for all, with stride 0, at an address that vector loads cannot read."""
    return offset_by_one(tensor[:, :1]).expand_as(tensor)


def far_apart(call: Mapping[str, Any]) -> dict[str, Any]:
    """The same values in one buffer, spread along axis 2 so that offsets pass 2^31."""
    names = [name for name in _VALUES if name in call]
    stride = 2 ** (2**31 // (max(call[name].shape[2] for name in names) - 1)).bit_length()
    rows = call["q"].new_empty(max(call[name].shape[2] for name in names), stride)
    spread, used = dict(call), 0
    for name in names:
        compact = call[name].movedim(2, 0)
        view = rows[: len(compact), used : used + compact[0].numel()].view(compact.shape)
        spread[name], used = view.copy_(compact).movedim(0, 2), used + compact[0].numel()
    return spread


def relaid(call: Mapping[str, Any], layout: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    return {name: layout(value) if name in _VALUES else value for name, value in call.items()}


def assert_near(result: Tensor, value: Tensor | float, *, scale: float | None = None) -> None:
    """Equal to a known value within a few roundings at `scale`, by default the value's own."""
    wanted = torch.as_tensor(value).detach().cpu().double()
    error = float((result.cpu().double() - wanted).abs().max())
    size = float(wanted.abs().max()) if scale is None else scale
    # Never tighter than fp32, in which the inputs were made.
    if not error <= 4 * max(torch.finfo(result.dtype).eps, 2**-21) * size:
        raise AssertionError(f"the result is {error:.3g} away from its known value")


def _weights_sum_to_one(call: Mapping[str, Any], results: Mapping[str, Tensor]) -> None:
    """With a gradient of ones, each query adds 1 to each channel of the values' gradient."""
    if (grad := results.get("grad_v", results.get("grad_v_ij"))) is not None:
        sums = grad.cpu().double().flatten(1, -2).sum(1) / call["q"].shape[1:-1].numel()
        if not float((sums - 1).abs().max()) < 0.01:
            raise AssertionError("the backward's weights do not sum to 1 at large logits")


def eight_bit_case(build: Callable[[Maker], dict[str, Any]]) -> Case:
    """`allow_8bit`, with equal weights and values of 1 and -1, of which 8 bits lose nothing."""

    def lossless(make: Maker) -> dict[str, Any]:
        call = build(make)
        signs = call["v"].sign().masked_fill(call["v"].isnan(), torch.nan)
        return call | {"q": torch.zeros_like(call["q"]), "v": signs, "allow_8bit": True}

    return Case("allow_8bit", lossless, (HALF, BRAIN), forward_only=True)


def shared_cases(call: Callable[..., Mapping[str, Any]], most_channels: int) -> Iterator[Case]:
    """`call(make, head_size=64, std=1.0)` builds a small call in which no query is empty."""

    def sized(head_size: int) -> Callable[[Maker], Mapping[str, Any]]:
        return lambda make: call(make, head_size=head_size)

    yield Case("plain", call, quick=True, replay=True)
    yield Case("lse_gradient", call, lse_gradient=True, quick=True)
    yield Case("heads_inside", lambda m: relaid(call(m), heads_inside), grad_out=heads_inside)
    yield Case("misaligned", lambda m: relaid(call(m), offset_by_one), grad_out=offset_by_one)
    yield Case(
        "channels_outside", lambda m: relaid(call(m), channels_outside), grad_out=channels_outside
    )
    yield Case(
        "expanded",
        lambda m: relaid(call(m), repeated_head),
        dtypes=(HALF,),
        grad_out=lambda grad: channels_outside(grad[:, :, :1]).expand_as(grad),
    )
    yield Case(
        "large_logits",
        lambda make: call(make, std=16.0),
        grad_out=lambda grad: grad.new_ones(()).expand_as(grad),
        expect=_weights_sum_to_one,
    )
    yield Case("negative_scale", lambda make: {**call(make), "scale": -0.3}, dtypes=(HALF, SINGLE))
    yield Case("zero_scale", lambda make: {**call(make), "scale": 0.0}, dtypes=(HALF,))
    yield Case("offsets_past_2_31", lambda make: far_apart(call(make)), dtypes=(HALF,), large=True)
    sizes = {16: (HALF,), 20: (HALF,), 48: (BRAIN, SINGLE), 128: (HALF, BRAIN), 256: (BRAIN,)}
    for head_size, dtypes in sizes.items():
        if head_size <= most_channels:
            widest = (SINGLE,) if head_size == most_channels else ()
            yield Case(f"head_size_{head_size}", sized(head_size), dtypes=(*dtypes, *widest))
