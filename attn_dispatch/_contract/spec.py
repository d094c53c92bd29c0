"""What defines an op."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, get_args

import torch
from torch import Tensor

from attn_dispatch._contract.case import Case
from attn_dispatch._contract.kernel import Result, Upstream
from attn_dispatch._contract.tensors import accumulation_dtype, dense_strides, with_rank

ArgsT = TypeVar("ArgsT", bound=tuple[Any, ...])

Role = Literal["value", "bias", "mask", "index", "seed", "factor"]
ROLES = get_args(Role)


@dataclass(frozen=True)
class TensorArg:
    """One tensor argument of an op. The core checks its type, dtype and device by its role.

    - "value": differentiable, in the op's dtype, cast by autocast.
    - "bias": differentiable, in any float dtype.
    - "mask": boolean.
    - "index": integers; the caller may also give an int, a list or a tensor on the host.
    - "seed": not given by the caller; drawn by the core when `dropout_p` is not 0.
    - "factor": in any float dtype, with no gradient; kernels see it contiguous, in fp32. The caller
      may also give a number, which stays one.
    """

    name: str
    role: Role = "value"
    ndim: int = 0
    """Kernels see it with axes of size 1 added in front, up to this rank."""
    quantized: tuple[torch.dtype, ...] = ()
    """8-bit dtypes that a value may have as well. In those it is not cast and has no gradient.
    Declare a trait for them, so that only kernels that read them are eligible."""
    stays_on_host: bool = False
    """For an index that has few possible values. Unless it is given on the device, kernels see it
    on the host, and can pass it as launch arguments."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OpSpec(Generic[ArgsT]):
    """An op. Its output has the dtype of its first tensor, and by default its shape.

    Its options are plain data: None, bools, numbers, strings, and tuples or lists of them.
    `backend` and `device` are reserved names.
    """

    name: str
    """What `attn_dispatch.call` takes."""
    tensors: tuple[TensorArg, ...]
    normalize: Callable[..., ArgsT]
    """Has the op's signature, less `return_lse`. It gets meta tensors, raises
    `InvalidInputError`, and returns the op's Args: a NamedTuple of two or more fields that holds
    `tensors` in their order and starts with the first. It may replace a default with a value."""
    dense: Callable[[ArgsT], tuple[Tensor, Tensor]]
    """The plain, differentiable formula in the inputs' dtype: output and LSE. It judges kernels."""
    cases: Callable[[], Iterable[Case]] = tuple
    """What the conformance suite runs. It has its own for the built-in ops."""
    flops: Callable[[ArgsT], int] | None = None
    """Useful FLOPs of a forward, for benchmarks, tuning and `FlopCounterMode`."""
    bytes: Callable[[ArgsT], int] | None = None
    """The fewest bytes that a forward moves."""
    check_values: Callable[[ArgsT, Collection[str]], None] | None = None
    """Validates the contents of the named index tensors, which are on the host."""
    visible: Callable[[ArgsT, Tensor], Tensor] | None = None
    """For `show`: which keys the given query rows see, `[B or 1, H or 1, rows, keys]`."""
    row_max: Callable[[ArgsT], Tensor] | None = None
    """The largest score of each row. An op that has it takes `return_stats`."""
    out_shape: Callable[[Mapping[str, Tensor]], Sequence[int]] | None = None
    """The output's shape, from the value tensors by name. Their sizes may be symbolic. The LSE has
    all its axes but the last."""
    is_empty: Callable[[ArgsT], bool] | None = None
    """Whether no query has a key, judging by shapes. By default, whether a required value tensor
    has no elements. Such a call gives zeros and runs no kernel."""
    empty_forward: Callable[[ArgsT, Result], None] | None = None
    """Amends the zeros and the LSE of `-inf` that an empty call gives, as for `split_k`'s sinks."""
    empty_backward: Callable[[ArgsT, Result, Upstream, Mapping[str, Tensor]], None] | None = None
    """Amends its gradients of zero. The result may have been merged with that of other keys."""
    traits: Mapping[str, Callable[[ArgsT], bool]] = field(default_factory=dict)
    """Predicates on shapes and dtypes, for what no option shows, such as a narrower `v`. A kernel
    must list a trait among its `options` to get a call that has it."""
    describe: Callable[[ArgsT], str] | None = None
    """How the call was understood, for `explain` and the log."""
    permissions: Collection[str] = ()
    """Flags that let a forward without gradients be less exact. No kernel need list one, and the
    Args hold False where gradients are wanted."""

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.normalize).parameters

    @functools.cached_property
    def positional(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY)

    @functools.cached_property
    def result_flags(self) -> tuple[str, ...]:
        return ("return_lse", "return_stats") if self.row_max else ("return_lse",)

    def requires(self, name: str) -> bool:
        return name in self.parameters and self.parameters[name].default is inspect.Parameter.empty

    def names(self, *roles: str) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors if tensor.role in roles)

    def result_shape(self, named: Mapping[str, Any]) -> tuple[int, ...]:
        """The output's shape for arguments given by name."""
        values = {
            arg.name: with_rank(named[arg.name], arg.ndim)
            for arg in self.tensors
            if (arg.role == "value" or arg is self.tensors[0])
            and isinstance(named.get(arg.name), Tensor)
        }
        first = values[self.tensors[0].name]
        return tuple(first.shape if self.out_shape is None else self.out_shape(values))

    def new_result(self, named: Mapping[str, Any], row_max: bool = False) -> Result:
        """Uninitialised results for arguments given by name, be they real, meta or fake."""
        first = with_rank(named[self.tensors[0].name], self.tensors[0].ndim)
        shape, dtype = self.result_shape(named), accumulation_dtype(first.dtype)
        statistics = [first.new_empty(shape[:-1], dtype=dtype) for _ in range(1 + row_max)]
        return Result(first.new_empty_strided(shape, dense_strides(first, shape)), *statistics)

    def needs_no_kernel(self, args: ArgsT) -> bool:
        named = {name: getattr(args, name) for name in self.names(*ROLES)}
        if 0 in self.result_shape(named):
            return True
        if self.is_empty is not None:
            return self.is_empty(args)
        return any(self.requires(name) and not named[name].numel() for name in self.names("value"))

    def misfit(self, args_type: type) -> str:
        """What is wrong with the type that `normalize` returns, if anything."""
        fields, tensors = tuple(getattr(args_type, "_fields", ())), self.names(*ROLES)
        in_order = tuple(name for name in fields if name in tensors) == tensors
        if in_order and len(fields) > 1 and fields[0] == tensors[0]:
            return ""
        return (
            f"`normalize` of the op {self.name!r} returns {args_type.__name__}{fields or ''}; "
            f"expected a NamedTuple of two or more fields that starts with {', '.join(tensors)}, "
            "in the order of `tensors`; other fields may lie between them"
        )
