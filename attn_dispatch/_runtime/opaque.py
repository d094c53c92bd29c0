"""The opaque torch ops through which traced code calls kernels.

`forward` and `backward` choose when they run. Exported programs hold them, so their schemas are
fixed; dispatch modes and tensor subclasses see them too.

`torch.compile` gets `forward_compiled` and `backward_compiled`. While it traces, these turn into
`forward_pinned` and `backward_pinned` if a CUDA graph may hold the call, and otherwise into
`forward.bare`, which is `forward` without autograd, and `backward`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._runtime import flops, opaque_autograd
from attn_dispatch._runtime import opaque_kernels as kernels
from attn_dispatch._runtime.capture import fits_in_graph
from attn_dispatch._runtime.memory import PLAIN_TYPES
from attn_dispatch._runtime.packing import SCHEMA, Packed

ops = torch.ops.attn_dispatch

_library = torch.library.Library("attn_dispatch", "DEF")
_SAVED = "Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse"
_FORWARD = f"({SCHEMA}, Tensor? seed) -> Tensor[]"
_BACKWARD = f"({SCHEMA}, Tensor? seed, Tensor? ticket, {_SAVED}) -> Tensor[]"
_PINNED_FORWARD = f"({SCHEMA}, Tensor? seed, str pin) -> Tensor[]"
_PINNED_BACKWARD = f"({SCHEMA}, Tensor? seed, str pin, bool standalone, {_SAVED}) -> Tensor[]"


def _is_traced(packed: Packed) -> bool:
    return not PLAIN_TYPES.issuperset(map(type, packed.tensors))


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    tags = [torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag]
    if not name.endswith("pinned"):  # A replay would not choose again.
        tags.append(torch.Tag.cudagraph_unsafe)
    _library.define(name + schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")

    def without_data(*arguments: Any) -> Any:
        # One meta tensor among real ones comes here too, and must not pass unvalidated.
        return (fake if _is_traced(Packed(*arguments[:6])) else run)(*arguments)

    torch.library.register_fake(f"attn_dispatch::{name}", without_data, lib=_library)


def _is_pinned(packed: Packed, pin: str, standalone: bool) -> bool:
    # A compiler backend may also run Dynamo's graph as it is, on real tensors.
    return bool(pin) and _is_traced(packed) and fits_in_graph(packed, pin, standalone)


def _compiled_forward(*arguments: Any) -> list[Tensor]:
    packed, (seed, pin) = Packed(*arguments[:6]), arguments[6:]
    pin = pin if _is_pinned(packed, pin, standalone=False) else ""
    return list(opaque_autograd.Compiled.apply(packed, seed, pin, *packed.tensors))


def _compiled_backward(*arguments: Any) -> Any:
    packed, pin, saved = Packed(*arguments[:6]), arguments[6], arguments[7:]
    if _is_pinned(packed, pin, standalone=True):
        return ops.backward_pinned.default(*packed, None, pin, True, *saved)
    return ops.backward.default(*packed, None, None, *saved)


_define("forward", _FORWARD, kernels.forward, kernels.fake_forward)
_define("forward.bare", _FORWARD, kernels.forward, kernels.fake_forward)
_define("backward", _BACKWARD, kernels.backward, kernels.fake_backward)
torch.library.register_autograd(
    "attn_dispatch::forward",
    opaque_autograd.differentiate_with_ticket,
    setup_context=opaque_autograd.save_with_ticket,
    lib=_library,
)
_define("forward_pinned", _PINNED_FORWARD, kernels.forward_pinned, kernels.fake_pinned_forward)
_define("backward_pinned", _PINNED_BACKWARD, kernels.backward_pinned, kernels.fake_backward)
for _name, _schema, _route in (
    ("forward_compiled", _PINNED_FORWARD, _compiled_forward),
    ("backward_compiled", f"({SCHEMA}, str pin, {_SAVED}) -> Tensor[]", _compiled_backward),
):
    _library.define(_name + _schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(_name, _route, "CompositeImplicitAutograd")
flops.register([ops.forward, ops.forward_pinned], [ops.backward, ops.backward_pinned])
