"""A validated call with its kernels chosen, ready to run on any data of the same shape."""

import dataclasses
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import dropout
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.kernel import Problem, Result, Upstream
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._contract.tensors import (
    accumulation_dtype,
    dense_strides,
    device_constant,
    with_rank,
)
from attn_dispatch._runtime import binding
from attn_dispatch._select import override, registry, selector

MAX_PLANS = 2048

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_new_tuple = tuple.__new__
# What Inductor's own code allocates with: it skips the dispatcher.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def _no_keys_forward(problem: Problem, args: Any, result: Result) -> None:
    result.out.zero_()
    for statistic in (result.lse, result.row_max):
        if statistic is not None:
            statistic.fill_(-math.inf)


def _no_keys_backward(*call: Any) -> None:
    for grad in call[-1].values():
        grad.zero_()


def _layout(like: Tensor) -> _Layout:
    return tuple(like.shape), dense_strides(like), like.dtype


def _strides(tensors: Iterable[Tensor | None]) -> Hashable:
    return tuple([tensor.stride() for tensor in tensors if tensor is not None])


class Plan:
    """Everything about a call that does not depend on its data."""

    def __init__(self, spec: OpSpec[Any], named: Mapping[str, Any], problem: Problem) -> None:
        self.spec, self.problem = spec, problem
        self.device: torch.device = named[spec.tensors[0].name].device
        self.forward_kernel: Callable[..., None] = _no_keys_forward
        self.backward_kernel: Callable[..., None] = _no_keys_backward
        self.returns_lse = "return_lse" in problem.options
        self.returns_stats = "return_stats" in problem.options
        self.returns_more = self.returns_lse or self.returns_stats

        meta, fields = problem.args, [arg.name for arg in spec.tensors]
        self.args_type = type(meta)
        # Autograd sees the fields up to the last tensor present; the rest never change.
        self.tensor_count = max(n for n in range(len(fields)) if meta[n] is not None) + 1
        self.tensor_names = fields[: self.tensor_count]
        self.fixed_fields = tuple(meta[self.tensor_count :])
        self._problems = {_strides(meta[: self.tensor_count]): problem}
        # Args are picked in one step from the caller's values followed by these constants.
        self.constants = (None, *self.fixed_fields)
        places = {name: place for place, name in enumerate(named)}
        slots = [places.get(name, len(named)) for name in self.tensor_names]
        self.pick = operator.itemgetter(
            *slots, *range(len(named) + 1, len(named) + len(self.constants))
        )
        self.has_indices = any(getattr(meta, name) is not None for name in spec.names("index"))
        self.adapts = any(
            twin is not None and not self._usable_as_is(named.get(arg.name), twin, arg.role)
            for arg, twin in zip(spec.tensors, meta, strict=False)
        )

        self.out_layout = _layout(meta[0])
        lse = meta[0].new_empty(meta[0].shape[:-1], dtype=accumulation_dtype(problem.dtype))
        self.lse_layout = _layout(lse)
        differentiated = (*spec.names("value"), *problem.gradients.intersection(spec.names("bias")))
        self.grad_layouts = {
            name: _layout(getattr(meta, name))
            for name in (differentiated if problem.gradients else ())
            if getattr(meta, name) is not None
        }
        kind = self.device.type
        self.autocast_type = kind if torch.amp.is_autocast_available(kind) else None
        self.on_gpu = kind == "cuda"
        self.switches_device = len(registry.devices_of(kind)) > 1

    def _usable_as_is(self, value: Any, twin: Tensor, role: str) -> bool:
        return (
            isinstance(value, Tensor)
            and (value.ndim, value.dtype, value.device) == (twin.ndim, twin.dtype, self.device)
            and not (role == "index" and self.device.type == "cpu")
        )

    @property
    def is_trivial(self) -> bool:
        """There is no query, no key or no data, so no kernel need run."""
        meta = self.problem.args
        tensors = (getattr(meta, name) for name in self.spec.names("value", "mask", "index"))
        return self.device.type == "meta" or any(t is not None and not t.numel() for t in tensors)

    def args(self, values: tuple[Any, ...], seed: Tensor | None = None) -> Any:
        """The kernel's Args from the caller's values, which come in the order first seen."""
        args = _new_tuple(self.args_type, self.pick(values + self.constants))
        if self.adapts or (self.has_indices and override.checks_device_values()):
            return self._adapted(args, seed)
        return args

    def _adapted(self, args: Any, seed: Tensor | None) -> Any:
        fields, literal = list(args), set()
        for place, arg in enumerate(self.spec.tensors):
            value = fields[place]
            if arg.role == "seed" and args.dropout_p:
                fields[place] = dropout.draw_seed(self.device) if seed is None else seed
            elif value is not None:
                if not isinstance(value, Tensor):
                    value = binding.host_indices(arg.name, value)
                    literal.add(place)
                fields[place] = with_rank(value, arg.ndim)
        if self.has_indices:
            self._check_values(self.args_type(*fields))
            for place, arg in enumerate(self.spec.tensors):
                value = fields[place]
                if place in literal:
                    constant = device_constant(value.flatten().tolist(), self.device)
                    fields[place] = constant.view(value.shape)
                elif arg.role == "index" and value is not None:
                    fields[place] = binding.kernel_indices(value, self.device)
        return self.args_type(*fields)

    def _check_values(self, args: Any) -> None:
        readable = ("cpu", self.device.type) if override.checks_device_values() else ("cpu",)
        on_host = {
            name: tensor.cpu()
            for name in self.spec.names("index")
            if (tensor := getattr(args, name)) is not None and tensor.device.type in readable
        }
        if on_host and self.spec.check_values is not None:
            try:
                self.spec.check_values(args._replace(**on_host), on_host.keys())
            except InvalidInputError as error:
                raise InvalidInputError(f"{self.spec.name}: {error}") from None

    def check_saved(self, **saved: Tensor | None) -> None:
        """Validate the output, LSE and gradients that a caller hands to a backward."""
        for name, tensor in saved.items():
            shape, _, dtype = self.lse_layout if name.endswith("lse") else self.out_layout
            expected = (list(shape), dtype, self.device)
            if tensor is not None and (list(tensor.shape), tensor.dtype, tensor.device) != expected:
                raise InvalidInputError(
                    f"{self.spec.name}: `{name}` is {list(tensor.shape)}, {tensor.dtype}, on "
                    f"{tensor.device}; expected {list(shape)}, {dtype}, on {self.device}, as the "
                    "forward returns it."
                )

    def needs_cast(self) -> bool:
        """Whether autocast, being on, would change this plan's dtype."""
        return self.problem.dtype not in (torch.get_autocast_dtype(self.device.type), torch.float64)

    def _empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _run_guarded(self, kernel: Callable[..., None], *call: Any) -> None:
        """Run with the tensors' device current, and autocast off: kernels pick their precision."""
        kind = self.autocast_type
        with torch.accelerator.device_index(self.device.index if self.switches_device else None):
            if kind is None or not torch.is_autocast_enabled(kind):
                return kernel(*call)
            torch.set_autocast_enabled(kind, False)
            try:
                kernel(*call)
            finally:
                torch.set_autocast_enabled(kind, True)

    def _is_ready(self) -> bool:
        """Whether a kernel can be called as things stand."""
        if self.switches_device and torch.accelerator.current_device_index() != self.device.index:
            return False
        return self.autocast_type is None or not torch.is_autocast_enabled(self.autocast_type)

    def forward(self, args: Any) -> Result:
        ready = self._is_ready()
        empty = empty_on_current_gpu if ready and self.on_gpu else self._empty
        row_max = empty(*self.lse_layout) if self.returns_stats else None
        result = _new_tuple(Result, (empty(*self.out_layout), empty(*self.lse_layout), row_max))
        if ready:
            self.forward_kernel(self.problem, args, result)
        else:
            self._run_guarded(self.forward_kernel, self.problem, args, result)
        return result

    def backward(
        self, args: Any, result: Result, grad_out: Tensor | None, grad_lse: Tensor | None
    ) -> dict[str, Tensor]:
        if grad_out is None:
            grad_out = result.out.new_zeros(()).expand_as(result.out)
        upstream = Upstream(grad_out, None if grad_lse is None else grad_lse.contiguous())
        ready = self._is_ready()
        empty = empty_on_current_gpu if ready and self.on_gpu else self._empty
        grads = {name: empty(*layout) for name, layout in self.grad_layouts.items()}
        call = (self._problem_for(args), args, result, upstream, grads)
        if ready:
            self.backward_kernel(*call)
        else:
            self._run_guarded(self.backward_kernel, *call)
        return grads

    def _problem_for(self, args: Any) -> Problem:
        """The problem that is true of saved tensors, which hooks may give back in other strides."""
        strides = _strides(args[: self.tensor_count])
        if strides not in self._problems:
            twins = [None if t is None else binding.meta_like(t) for t in args[: self.tensor_count]]
            relaid = self.args_type(*twins, *self.fixed_fields)
            self._problems[strides] = dataclasses.replace(self.problem, args=relaid, memo={})
        return self._problems[strides]


def row_sum(lse: Tensor, row_max: Tensor) -> Tensor:
    return torch.exp(lse - row_max.masked_fill(row_max == -math.inf, 0))


def _signature(name: str, value: Any, indices: Collection[str]) -> Hashable:
    """Everything about an argument that a plan may depend on."""
    if not isinstance(value, Tensor):
        if name in indices and value is not None:
            return binding.host_indices(name, value).shape
        return repr(value)  # Unlike ==, it tells 1 from 1.0 and True, and takes lists.
    if value.layout != torch.strided or value.is_nested:
        return None  # Validation refuses it.
    return value.shape, value.stride(), value.dtype, value.device


def remember(key: Hashable, entry: object) -> None:
    """Add to the cache, dropping its oldest entry if it is full. Hold the registry's lock."""
    if key not in registry.plans and len(registry.plans) >= MAX_PLANS:
        del registry.plans[next(iter(registry.plans))]
    registry.plans[key] = entry


def find_plan(
    op: str,
    named: Mapping[str, Any],
    request: override.Request,
    gradients: tuple[str, ...],
    deterministic: bool,
    backward_only: bool = False,
) -> Plan:
    """The plan for arguments given by name: from the cache, or validated and chosen now."""
    settings = (op, request, gradients, deterministic, backward_only)
    spec = registry.op_spec(op)
    indices = spec.names("index")
    key = (settings, *named, *[_signature(name, value, indices) for name, value in named.items()])
    plan: Plan | None = registry.plans.get(key)
    if plan is not None:
        return plan
    with registry.lock:
        problem = binding.describe_call(
            spec, binding.bind(spec, (), named), gradients, deterministic
        )
        allowed = override.parse(request)
        plan = Plan(spec, named, problem)
        if not plan.is_trivial:
            choice = selector.choose(problem, allowed, backward_only=backward_only)
            selector.require(choice)
            selector.warn_if_slow(choice, allowed)
            if choice.forward and choice.forward.kernel:
                plan.forward_kernel = choice.forward.kernel.run
            if choice.backward and choice.backward.kernel:
                plan.backward_kernel = choice.backward.kernel.run
        remember(key, plan)
    return plan


def kernel_args(op: str, named: Mapping[str, Any], seed: Tensor | None = None) -> Any:
    """The validated Args that a kernel would get for arguments given by name."""
    spec = registry.op_spec(op)
    named = binding.bind(spec, (), named)
    plan = Plan(spec, named, binding.describe_call(spec, named, (), False))
    return plan.args(tuple(named.values()), seed)
