"""The records that a plugin hands over, and those that its kernels receive."""

import collections
import functools
import importlib
import operator
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract.approximation import QUANTIZABLE_OPS, ErrorRule, Quantization
from attn_dispatch._contract.device import Device

API_VERSION = 1

Direction = Literal["forward", "backward"]
"""Which pass a kernel computes."""


class Result(NamedTuple):
    """The buffers that a forward fills and a backward reads."""

    out: Tensor
    lse: Tensor
    """Contiguous, shape `out.shape[:-1]`, fp32 (fp64 for fp64 input)."""
    row_max: Tensor | None = None
    """Like `lse`; present only under `return_stats`."""


class Upstream(NamedTuple):
    """The gradients that arrive for a `Result`."""

    out: Tensor
    """Any strides, 0 included."""
    lse: Tensor | None = None
    """Like `Result.lse`; None when nothing depends on the LSE."""

    def out_by_row(self) -> Tensor:
        """`out`, written out if its rows or columns repeat, as after a sum or a mean.

        That takes no more memory than the output, and fast loads need rows of their own.
        """
        return self.out.contiguous() if 0 in self.out.stride()[2:] else self.out


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A valid call without its data. One object serves all calls that differ only in data."""

    op: str
    device: Device
    dtype: torch.dtype
    head_size: int
    args: Any
    """The op's Args, holding meta tensors with the real shapes and strides."""
    options: frozenset[str] = frozenset()
    """The optional arguments that differ from their defaults, `scale` aside, and the traits."""
    gradients: frozenset[str] = frozenset()
    """The arguments whose gradients are wanted; empty for inference."""
    deterministic: bool = False
    permissions: frozenset[str] = frozenset()
    """The permissions that the caller gave. They apply, and show in `args`, only in inference."""
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    """For kernels to keep launch configurations in. Never keep tensors here."""


@dataclass(frozen=True)
class Target:
    """Devices that a kernel runs on. None means any."""

    type: str | None = None
    vendor: str | None = None
    architectures: Container[str] | None = None
    emulated: bool = False
    """Runs under an interpreter there, so it is used only when asked for by name."""

    def __post_init__(self) -> None:
        if isinstance(self.architectures, str):
            raise TypeError(
                f"architectures is a string; expected a set: {{{self.architectures!r}}}"
            )
        names = self.architectures
        if not isinstance(names, Container | None) or (
            isinstance(names, Iterable) and not all(isinstance(name, str) for name in names)
        ):
            raise TypeError(f"architectures is {names!r}; expected names, such as {{'sm_90'}}")
        for name, word in (("type", self.type), ("vendor", self.vendor)):
            if not isinstance(word, str | None):
                raise TypeError(f"{name} is {word!r}; expected a string or None")

    def matches(self, device: Device) -> bool:
        """Whether the device has this type, vendor and architecture."""
        return (
            self.type in (None, device.type)
            and self.vendor in (None, device.vendor)
            and (self.architectures is None or device.architecture in self.architectures)
        )

    def __str__(self) -> str:
        words = [word for word in (self.vendor, self.type) if word]
        if isinstance(self.architectures, Iterable):
            words.append("/".join(sorted(self.architectures)))
        elif self.architectures is not None:
            words.append(str(self.architectures))
        return " ".join(words) or "any device"


class Rank(int):
    """A rank with a reservation, which `explain` prints: "eligible, but slower here: ..."."""

    reason: str

    def __new__(cls, rank: int, reason: str = "") -> "Rank":
        if not isinstance(reason, str):
            raise TypeError(f"reason is {reason!r}; expected a string")
        self = super().__new__(cls, operator.index(rank))
        self.reason = reason
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """One direction of one op, with its limits as data.

    A forward is `run(problem, args, result)` and a backward is
    `run(problem, args, result, upstream, grads)`. Both write every element of the buffers that
    they are given (`result` and `grads` respectively) and modify nothing else.
    """

    op: str
    direction: Direction
    run: Callable[..., None]
    """The function, or `lazy("module:function")`."""
    rank: int | Callable[[Problem], int]
    """The highest eligible rank wins: `reference` has 0, `triton` about 100 and `sm90` 200. A
    `Rank` also says why it is low. Tuning overrides ranks, except a negative one from a function,
    which marks a last resort."""
    targets: Sequence[Target]
    dtypes: Collection[torch.dtype]
    head_sizes: Container[int] | None = None
    """None is any."""
    options: Collection[str] = ()
    """Every optional argument that a call may change from its default, `scale` and permissions
    aside, and every trait that it takes. A call with any other goes to another kernel. It may also
    list "return_lse", "return_stats" and "grad:NAME"; see docs/plugins.md#kernels."""
    deterministic: bool = False
    """Equal inputs give equal bits."""
    requires: Mapping[str, str] = field(default_factory=dict)
    """Version specifiers by package name, such as `{"triton": ">=3.6"}`."""
    private_lse: bool = False
    """The LSE comes from rounded scores. The kernel then pairs only with its backend's other
    `private_lse` direction, and serves neither `return_stats` nor `attn_dispatch.backward`."""
    name: str = ""
    """Tells a backend's kernels for one op and direction apart, in verdicts, profiles and logs."""
    check: Callable[[Problem], Iterable[str]] | None = None
    """Yields a reason for each further limit that the problem breaks. It runs only on problems
    within the limits above."""
    capturable: bool | None = None
    """Whether it can be replayed from a CUDA graph: it reads no device data on the host. Unless
    this is True, compiled code keeps it out of graphs. If it is False, a capture by hand raises."""
    permission: str | None = None
    """One of the op's permissions, such as "allow_8bit". The forward then runs only in calls that
    give it and want no gradients."""
    error_rule: ErrorRule | None = None
    """By how much more than an exact kernel it may err. It needs a `permission`."""

    def __post_init__(self) -> None:
        for name, word in (("op", self.op), ("name", self.name)):
            if not isinstance(word, str):
                raise TypeError(f"{name} is {word!r}; expected a string")
        if self.direction not in ("forward", "backward"):
            raise ValueError(f"direction is {self.direction!r}; expected 'forward' or 'backward'")
        if not callable(self.run):
            raise TypeError(f'run is {self.run!r}; expected a function, or lazy("module:function")')
        if not callable(self.rank) and not isinstance(self.rank, int):
            raise TypeError(f"rank is {self.rank!r}; expected an int, or a function that gives one")
        if not all(isinstance(dtype, torch.dtype) for dtype in self.dtypes):
            raise TypeError(f"dtypes is {self.dtypes!r}; expected ones such as torch.float16")
        if isinstance(self.options, str):
            raise TypeError(f"options is a string; expected names, such as {{{self.options!r}}}")
        if not isinstance(self.options, Iterable) or not all(
            isinstance(o, str) for o in self.options
        ):
            raise TypeError(f"options is {self.options!r}; expected a set of names")
        if isinstance(self.targets, Target) or not all(isinstance(t, Target) for t in self.targets):
            raise TypeError(f"targets is {self.targets!r}; expected a list of Target records")
        self._check_approximation()

    def _check_approximation(self) -> None:
        permission, rule = self.permission, self.error_rule
        if not isinstance(permission, str | None):
            raise TypeError(f"permission is {permission!r}; expected a name, such as 'allow_8bit'")
        if isinstance(rule, type) or not (isinstance(rule, Quantization | None) or callable(rule)):
            raise TypeError(f"error_rule is {rule!r}; expected a Quantization record or a function")
        if rule is not None and permission is None:
            raise ValueError("error_rule came without a permission; only a caller can allow errors")
        if permission is not None and (self.direction == "backward" or self.private_lse):
            raise ValueError(
                f"permission is {permission!r} on a backward or with private_lse; a permission "
                "reaches only a forward without gradients"
            )
        if isinstance(rule, Quantization) and self.op not in QUANTIZABLE_OPS:
            raise ValueError(
                f"error_rule is a Quantization, which describes {' and '.join(QUANTIZABLE_OPS)}; "
                f"for {self.op}, expected a function that gives ErrorBounds"
            )


class KernelId(NamedTuple):
    """Names one kernel, alike in every process with the same plugins."""

    backend: str
    op: str
    direction: Direction
    variant: str
    """The kernel's `name`, numbered from the second on where several share one."""

    @property
    def label(self) -> str:
        return f"{self.backend} ({self.variant})" if self.variant else self.backend

    def __str__(self) -> str:
        return f"{self.op} {self.direction} on {self.label}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Backend:
    """A named set of kernels."""

    name: str
    """Lower case; what users pass as `backend=`."""
    api_version: int
    """The plugin API version that it was written for, as a literal number: 1."""
    kernels: Sequence[Kernel]
    """Several may serve one op and direction."""
    probe: Callable[[], object] | None = None
    """Raises `BackendUnavailable` if software is missing. It runs once, when first needed."""
    fallback: bool = False
    """Slow by design: an accelerator call that lands here warns."""
    optional: bool = False
    """Its software is an extra that few machines have. If `probe` raises or a kernel's `requires`
    is not met, `explain` says why, and no call warns."""
    load: Callable[[], object] | None = None
    """A second `probe`, for imports that take seconds. It runs once, when one of the kernels would
    be chosen. If it raises, the call warns and goes to the next backend."""

    @functools.cached_property
    def kernels_by_id(self) -> Mapping[KernelId, Kernel]:
        found, seen = {}, collections.Counter[KernelId]()
        for kernel in self.kernels:
            identity = KernelId(self.name, kernel.op, kernel.direction, kernel.name)
            seen[identity] += 1
            if (count := seen[identity]) > 1:
                identity = identity._replace(variant=f"{kernel.name} #{count}".strip())
            found[identity] = kernel
        return found


def lazy(path: str) -> Callable[..., Any]:
    """The function at "module:name", imported on its first call."""
    module, _, name = path.partition(":")

    @functools.cache
    def load() -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(importlib.import_module(module), name)
        return function

    def run(*args: Any) -> Any:
        return load()(*args)

    return run
