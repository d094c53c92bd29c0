"""Names the arguments of a call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._runtime import autocast
from attn_dispatch._select import registry

# Other libraries' names: ours, and what differs.
_FOREIGN_NAMES = {
    "atten_mask": (
        "mask",
        " with True = attend; torch_npu's has True = drop, so pass `~atten_mask`",
    ),
    "attn_mask": ("mask", " with True = attend (FloydNet's has True = drop), or a float `bias`"),
    "attention_mask": ("mask", " with True = attend"),
    "attn_bias": ("bias", ""),
    "scale_value": ("scale", ", whose default is D ** -0.5"),
    "softmax_scale": ("scale", ""),
    "sm_scale": ("scale", ""),
    "softmax_cap": ("softcap", ""),
    "dropout": ("dropout_p", ""),
    "is_causal": ("causal", ""),
    "block_map": ("block_mask", " with True = attend"),
    "variable_block_sizes": ("kv_block_sizes", ""),
    "window_size": ("window", ""),
    "text_length": ("text_len", ""),
    "sliding_window": ("window", ""),
    "s_aux": ("sinks", ""),
    "k_descale": ("k_scale", ""),
    "v_descale": ("v_scale", ""),
    "cache_seqlens": ("kv_lens", ""),
    "block_table": ("page_table", ""),
}


def _unknown_option(spec: OpSpec[Any], name: str) -> InvalidInputError:
    known = [*spec.parameters, *spec.result_flags]
    ours, remark = _FOREIGN_NAMES.get(name, ("", ""))
    fix = f"{checks.suggestion(name, known)} It takes {', '.join(known)}."
    if ours in known:
        fix = f" Here it is `{ours}`{remark}."
    elif ours == "mask":
        fix += " It has no token `mask`; all our masks have True = attend."
    return InvalidInputError(f"{spec.name}: unknown option `{name}`.{fix}")


def bind(spec: OpSpec[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, in the order in which they were given."""
    if len(args) > len(spec.positional):
        raise InvalidInputError(
            f"{spec.name}: got {len(args)} positional arguments; expected "
            f"{', '.join(spec.positional)}. Pass options by name."
        )
    named = dict(zip(spec.positional, args, strict=False))
    for name, value in kwargs.items():
        if name in named:
            raise InvalidInputError(f"{spec.name}: `{name}` was given by position and by name.")
        if name not in spec.parameters and name not in spec.result_flags:
            raise _unknown_option(spec, name)
        named[name] = value
    missing = [name for name in spec.parameters if spec.requires(name) and name not in named]
    if missing:
        listed = ", ".join(f"`{name}`" for name in missing)
        raise InvalidInputError(f"{spec.name}: {listed} must be given; there is no default.")
    return named


def wanted_gradients(names: Sequence[str], named: Mapping[str, Any]) -> tuple[str, ...]:
    if not torch.is_grad_enabled():
        return ()
    return tuple([n for n in names if isinstance(named.get(n), Tensor) and named[n].requires_grad])


class Call(NamedTuple):
    """A call with its arguments named and cast, not yet validated."""

    spec: OpSpec[Any]
    named: Mapping[str, Any]
    gradients: tuple[str, ...] = ()


def prepare(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """The call that these arguments make under the present grad mode and autocast."""
    spec = registry.op_spec(op)
    named = autocast.cast(spec.names("value"), bind(spec, args, kwargs))
    return Call(spec, named, wanted_gradients(spec.names("value", "bias", "factor"), named))
