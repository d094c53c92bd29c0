"""The opaque torch ops through which traced code calls kernels.

`forward` and `backward` choose when they run. Exported programs hold them, so their schemas are
fixed; dispatch modes and tensor subclasses see them too.

`torch.compile` gets `compiled_forward` and `compiled_backward`. While it traces, these turn into
`pinned_forward` and `pinned_backward`, or into their `uncaptured` overloads, which Inductor leaves
out of CUDA graphs.
"""

import functools
from collections.abc import Callable, Sequence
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


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], in_graph: bool
) -> None:
    tags = [torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag]
    _library.define(name + schema, tags=tags if in_graph else [*tags, torch.Tag.cudagraph_unsafe])
    _library.impl(name, run, "CompositeExplicitAutograd")

    def without_data(*arguments: Any) -> Any:
        # One meta tensor among real ones comes here too, and must not pass unvalidated.
        return (fake if _is_traced(Packed(*arguments[:6])) else run)(*arguments)

    torch.library.register_fake(f"attn_dispatch::{name}", without_data, lib=_library)


def _define_pinned(
    direction: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    for overload, in_graph in (("", True), (".uncaptured", False)):
        _define(
            f"pinned_{direction}{overload}",
            schema,
            functools.partial(run, in_graph),
            fake,
            in_graph,
        )
    _library.define(f"compiled_{direction}{schema}", tags=[torch.Tag.pt2_compliant_tag])


def _pinned_ops(arguments: Sequence[Any], standalone: bool) -> tuple[Any, Any]:
    packed = Packed(*arguments[:6])
    # A compiler backend may also run Dynamo's graph as it is, on real tensors.
    if _is_traced(packed) and fits_in_graph(packed, arguments[7], standalone):
        return ops.pinned_forward.default, ops.pinned_backward.default
    return ops.pinned_forward.uncaptured, ops.pinned_backward.uncaptured


def _compiled_forward(*arguments: Any) -> list[Tensor]:
    pair = _pinned_ops(arguments, standalone=False)
    return list(opaque_autograd.Pinned.apply(pair, arguments, *arguments[2]))


def _compiled_backward(*arguments: Any) -> Any:
    return _pinned_ops(arguments, standalone=True)[1](*arguments)


_define("forward", _FORWARD, kernels.forward, kernels.fake_forward, in_graph=False)
_define("backward", _BACKWARD, kernels.backward, kernels.fake_backward, in_graph=False)
torch.library.register_autograd(
    "attn_dispatch::forward",
    opaque_autograd.differentiate_with_ticket,
    setup_context=opaque_autograd.save_with_ticket,
    lib=_library,
)
_define_pinned("forward", _PINNED_FORWARD, kernels.pinned_forward, kernels.fake_pinned_forward)
_define_pinned("backward", _PINNED_BACKWARD, kernels.pinned_backward, kernels.fake_backward)
_library.impl("compiled_forward", _compiled_forward, "CompositeImplicitAutograd")
_library.impl("compiled_backward", _compiled_backward, "CompositeImplicitAutograd")
flops.register([ops.forward, ops.pinned_forward], [ops.backward, ops.pinned_backward])
