"""The opaque torch ops through which traced code calls kernels.

`forward` and `backward` choose when they run. Exported programs hold them, so their schemas are
fixed; dispatch modes and tensor subclasses see them too.

`torch.compile` gets `compiled_forward` and `compiled_backward`. While it traces, these turn into
`pinned_forward` and `pinned_backward`, or into their `uncaptured` overloads, which Inductor leaves
out of CUDA graphs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from attn_dispatch._runtime import flops, opaque_autograd, opaque_kernels
from attn_dispatch._runtime.capture import fits_in_graph
from attn_dispatch._runtime.memory import PLAIN_TYPES
from attn_dispatch._runtime.packing import SCHEMA, Packed

ops = torch.ops.attn_dispatch

_library = torch.library.Library("attn_dispatch", "DEF")
_SAVED = "Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse"
_PINNED_FORWARD = f"({SCHEMA}, Tensor? seed, str pin) -> Tensor[]"
_PINNED_BACKWARD = f"({SCHEMA}, Tensor? seed, str pin, bool standalone, {_SAVED}) -> Tensor[]"


def _is_traced(packed: Packed) -> bool:
    return not PLAIN_TYPES.issuperset(map(type, packed.tensors))


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], in_graph: bool
) -> Any:
    tags = [torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag]
    _library.define(name + schema, tags=tags if in_graph else [*tags, torch.Tag.cudagraph_unsafe])
    _library.impl(name, run, "CompositeExplicitAutograd")

    def without_data(*arguments: Any) -> Any:
        # One meta tensor among real ones comes here too, and must not pass unvalidated.
        return (fake if _is_traced(Packed(*arguments[:6])) else run)(*arguments)

    torch.library.register_fake(f"attn_dispatch::{name}", without_data, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(ops, packet), overload or "default")


def _pair(forward: Any, backward: Any) -> None:
    differentiate = functools.partial(opaque_autograd.differentiate, backward)
    torch.library.register_autograd(
        forward, differentiate, setup_context=opaque_autograd.save, lib=_library
    )


def _define_pinned(overload: str, in_graph: bool) -> None:
    forward = functools.partial(opaque_kernels.pinned_forward, in_graph)
    backward = functools.partial(opaque_kernels.pinned_backward, in_graph)
    fakes = opaque_kernels.fake_pinned_forward, opaque_kernels.fake_backward
    _pair(
        _define(f"pinned_forward{overload}", _PINNED_FORWARD, forward, fakes[0], in_graph),
        _define(f"pinned_backward{overload}", _PINNED_BACKWARD, backward, fakes[1], in_graph),
    )


def _define_compiled(direction: str, schema: str) -> None:
    pinned = getattr(ops, f"pinned_{direction}")

    def route(*arguments: Any) -> Any:
        packed, pin = Packed(*arguments[:6]), arguments[7]
        # A compiler backend may also run Dynamo's graph as it is, on real tensors.
        in_graph = _is_traced(packed) and fits_in_graph(packed, pin, direction == "backward")
        return (pinned.default if in_graph else pinned.uncaptured)(*arguments)

    _library.define(f"compiled_{direction}{schema}", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(f"compiled_{direction}", route, "CompositeImplicitAutograd")


_pair(
    _define(
        "forward",
        f"({SCHEMA}, Tensor? seed) -> Tensor[]",
        opaque_kernels.forward,
        opaque_kernels.fake_forward,
        in_graph=False,
    ),
    _define(
        "backward",
        f"({SCHEMA}, Tensor? seed, Tensor? ticket, {_SAVED}) -> Tensor[]",
        opaque_kernels.backward,
        opaque_kernels.fake_backward,
        in_graph=False,
    ),
)
_define_pinned("", in_graph=True)
_define_pinned(".uncaptured", in_graph=False)
_define_compiled("forward", _PINNED_FORWARD)
_define_compiled("backward", _PINNED_BACKWARD)
flops.register([ops.forward, ops.pinned_forward], [ops.backward, ops.pinned_backward])
