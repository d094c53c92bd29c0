"""Every private name of torch that the package uses, each with a slower public way.

The public way is taken where a name is gone, and everywhere under ATTN_DISPATCH_PUBLIC_ONLY=1.
"""

import concurrent.futures
import contextlib
import functools
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attn_dispatch._runtime.memory import holds_its_values

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

PUBLIC_ONLY = os.environ.get("ATTN_DISPATCH_PUBLIC_ONLY") == "1"


def _private(path: str, otherwise: Any = None) -> Any:
    try:
        return otherwise if PUBLIC_ONLY else operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _variable(module: str, name: str, otherwise: Callable[[], Any]) -> Callable[[], Any]:
    """A reader of a module's variable."""
    if _private(f"{module}.{name}") is None:
        return otherwise
    return functools.partial(getattr, _private(module), name)


class _RefusesTransforms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _transforming() -> bool:
    try:
        _RefusesTransforms.apply()
    except RuntimeError:
        return True
    return False


def _forward_level() -> int:
    # Outside a dual level there is nothing to unpack, and the tensor itself comes back.
    probe = torch.empty(0, device="meta")
    return -1 if forward_ad.unpack_dual(probe).primal is probe else 0


def _empty_on_current_gpu(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


deterministic = _private(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
transforming = _private("_C._are_functorch_transforms_active", _transforming)
forward_level = _variable("autograd.forward_ad", "_current_level", _forward_level)
# What Inductor's own code allocates with: it skips the dispatcher.
empty_on_current_gpu = _private("_C._dynamo.guards._empty_strided_cuda", _empty_on_current_gpu)
# Nothing public answers these two, and "yes" is never wrong.
under_dispatch_mode = _private("_C._len_torch_dispatch_stack", lambda: True)
profiling = _variable("autograd.profiler", "_is_profiler_enabled", lambda: True)
DispatchMode: Any = _private("utils._python_dispatch.TorchDispatchMode")
"""None if it is gone."""

_TensorGuards = _private("_C._dynamo.guards.TensorGuards")


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparation for torch.func, which triples the cost."""
    if hasattr(_private("_C._FunctionBase"), "apply"):
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return function.apply


def constant_to_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, less its import of Dynamo and with it Triton."""
    if PUBLIC_ONLY:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compiler_may_use_cuda_graphs() -> bool:
    """While Dynamo traces: False if its backend is known to record no CUDA graphs."""
    try:
        translator = _private("_dynamo.symbolic_convert.InstructionTranslator")
        compiler = translator.current_tx().output.compiler_fn
        if compiler._compiler_name == "inductor":
            return bool(compiler.get_compiler_config()["triton.cudagraphs"])
        return compiler._compiler_name not in ("eager", "aot_eager")
    except (AttributeError, KeyError):
        return True


def example_size(size: Any) -> int | None:
    """A traced size's first value, without the guard that `int` adds; None if data decides it."""
    node = None if PUBLIC_ONLY else getattr(size, "node", None)
    try:
        return int(getattr(node, "hint", size))
    except (TypeError, RuntimeError):
        return None


def outside_modes(action: Callable[[], T]) -> T:
    """Run where no dispatch mode fakes or records tensors."""
    if suspended := _private("utils._python_dispatch._disable_current_modes"):
        with suspended():
            return action()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Modes belong to their thread.
        return pool.submit(action).result()


if DispatchMode is not None:

    class _Hollow(DispatchMode):
        def __torch_dispatch__(self, *_: Any) -> Tensor:
            return torch.empty(0, device="cpu")


def version_witness(tensor: Tensor) -> Tensor:
    """A tensor that counts the same edits in place, and if possible is plain and empty."""
    # Autograd ties a view's version to its base, whatever the dispatcher returns for the view.
    with contextlib.nullcontext() if DispatchMode is None else _Hollow():
        return tensor.detach()


def _facts(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    kind = tensor.device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    form = type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()
    return form, tensor.requires_grad, holds_its_values(tensor), casting, torch.jit.is_tracing()


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A check that other tensors match these.

    It covers type, dtype, device, sizes, strides, requires_grad and the dispatch keys, which say
    whether autocast is on.
    """
    if len(set(map(id, tensors))) < len(tensors):  # torch's guard refuses a repeated tensor.
        singles = [guard([tensor]) for tensor in tensors]
        return lambda *others: all(map(operator.call, singles, others))
    try:
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (TypeError, AttributeError):  # It is gone, or has changed.
        known = list(map(_facts, tensors))
        return lambda *others: list(map(_facts, others)) == known
