"""What defines an op."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor

from attn_dispatch._contract.case import Case

ArgsT = TypeVar("ArgsT", bound=tuple[Any, ...])


@dataclass(frozen=True)
class TensorArg:
    """One tensor argument of an op. The core checks its type, dtype and device by its role.

    - "value": differentiable, in the op's dtype, cast by autocast.
    - "bias": differentiable, in any float dtype.
    - "mask": boolean.
    - "index": integers; the caller may also give an int, a list or a tensor on the host.
    - "seed": not given by the caller; drawn by the core when `dropout_p` is not 0.
    """

    name: str
    role: Literal["value", "bias", "mask", "index", "seed"] = "value"
    ndim: int = 0
    """Kernels see it with axes of size 1 added in front, up to this rank."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OpSpec(Generic[ArgsT]):
    """An op. Its output has the shape and dtype of its first tensor."""

    name: str
    tensors: tuple[TensorArg, ...]
    normalize: Callable[..., ArgsT]
    """Has the op's signature, less `return_lse`. It gets meta tensors, raises
    `InvalidInputError`, and returns a NamedTuple that starts with the fields in `tensors`."""
    dense: Callable[[ArgsT], tuple[Tensor, Tensor]]
    """The plain, differentiable formula in the inputs' dtype: output and LSE."""
    cases: Callable[[], Iterable[Case]]
    """What the conformance suite runs."""
    flops: Callable[[ArgsT], int] | None = None
    """Useful FLOPs of a forward."""
    bytes: Callable[[ArgsT], int] | None = None
    """The fewest bytes that a forward moves."""
    check_values: Callable[[ArgsT, Collection[str]], None] | None = None
    """Validates the contents of the named index tensors, which are on the host."""
    visible: Callable[[ArgsT, Tensor], Tensor] | None = None
    """For `show`: which keys the given query rows see, `[B or 1, H or 1, rows, keys]`."""
    row_max: Callable[[ArgsT], Tensor] | None = None
    """The largest score of each row. An op that has it takes `return_stats`."""

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.normalize).parameters

    @functools.cached_property
    def positional(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY)

    def names(self, *roles: str) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors if tensor.role in roles)
