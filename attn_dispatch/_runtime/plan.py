"""A validated call with its kernels chosen, ready to run on any data of the same shape."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.kernel import KernelId, Problem, Result, Upstream
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._contract.tensors import capturing, dense_strides, is_quantized, meta_like
from attn_dispatch._runtime.arguments import Arguments
from attn_dispatch._runtime.binding import Call
from attn_dispatch._runtime.indices import from_literal
from attn_dispatch._runtime.memory import in_memory
from attn_dispatch._runtime.torch_private import empty_on_current_gpu, profiling
from attn_dispatch._select import registry
from attn_dispatch._select.choice import Choice, Verdict
from attn_dispatch._select.override import Conditions

Saved = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""The output, the LSE and their gradients."""
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_new_tuple = tuple.__new__


class Step(NamedTuple):
    """What runs for one direction."""

    run: Callable[..., None]
    label: str
    """For the profiler."""


def _no_keys_forward(spec: OpSpec[Any], problem: Problem, args: Any, result: Result) -> None:
    result.out.zero_()
    for statistic in (result.lse, result.row_max):
        if statistic is not None:
            statistic.fill_(-math.inf)
    if spec.empty_forward is not None:
        spec.empty_forward(args, result)


def _no_keys_backward(spec: OpSpec[Any], problem: Problem, *call: Any) -> None:
    for grad in call[-1].values():
        grad.zero_()
    if spec.empty_backward is not None:
        spec.empty_backward(*call)


def _refusing_capture(run: Callable[..., None], identity: KernelId) -> Callable[..., None]:
    def checked(problem: Problem, args: Any, *buffers: Any) -> None:
        if capturing(args[0].device):
            raise RuntimeError(
                f"{identity} waits for the GPU, so a CUDA graph cannot record it. "
                "`attn_dispatch.explain` says why no other kernel was chosen. Change the call, run "
                "it outside the capture, or use torch.compile, which leaves it out of its graphs."
            )
        run(problem, args, *buffers)

    return checked


def _step(choice: Choice, verdict: Verdict | None, otherwise: Callable[..., None]) -> Step:
    if verdict is None or verdict.kernel is None or verdict.identity is None:
        return Step(otherwise, f"attn_dispatch::{choice.problem.op} with no keys")
    run = verdict.kernel.run
    if verdict.kernel.capturable is False and choice.problem.device.type == "cuda":
        run = _refusing_capture(run, verdict.identity)
    return Step(run, f"attn_dispatch::{verdict.identity}")


def _layout(like: Tensor) -> _Layout:
    return tuple(like.shape), dense_strides(like), like.dtype


def _strides(tensors: Iterable[Tensor | None]) -> Hashable:
    return tuple([tensor.stride() for tensor in tensors if tensor is not None])


class Plan(Arguments):
    """Everything about a call that does not depend on its data."""

    def __init__(self, call: Call, choice: Choice, conditions: Conditions) -> None:
        spec, problem, meta = call.spec, choice.problem, choice.problem.args
        super().__init__(call, problem)
        self.conditions, self.capturable = conditions, choice.capturable
        self.choice, self.measuring = choice, conditions.catalog.measuring
        self.forward_step = _step(choice, choice.forward, functools.partial(_no_keys_forward, spec))
        self.backward_step = _step(
            choice, choice.backward, functools.partial(_no_keys_backward, spec)
        )
        self.returns_lse = "return_lse" in problem.options
        self.returns_stats = "return_stats" in problem.options
        self.returns_more = self.returns_lse or self.returns_stats
        # With these, the call can be written out again from its Args.
        self.gradients = call.gradients
        self.options = {n: v for n, v in call.named.items() if n not in self.tensor_names}
        self.ranks = {
            name: (value if isinstance(value, Tensor) else from_literal(name, value)).ndim
            for name in self.tensor_names
            if (value := call.named.get(name)) is not None
        }
        self._problems = {_strides(self.tensors_of(meta)): problem}

        self.out_layout, self.lse_layout = map(_layout, spec.new_result(meta._asdict())[:2])
        differentiated = (*spec.names("value"), *problem.gradients.intersection(spec.names("bias")))
        self.grad_layouts = {
            name: _layout(getattr(meta, name))
            for name in (differentiated if problem.gradients else ())
            if getattr(meta, name) is not None and not is_quantized(getattr(meta, name))
        }
        kind = self.device.type
        self.autocast_type = kind if torch.amp.is_autocast_available(kind) else None
        self.on_gpu = kind == "cuda"
        self.switches_device = len(registry.devices_of(kind)) > 1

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

    def _run(self, step: Step, *call: Any) -> None:
        """Run with autocast off, since kernels pick their precision."""
        kind = self.autocast_type
        if kind is None or not torch.is_autocast_enabled(kind):
            return step.run(*call)
        torch.set_autocast_enabled(kind, False)
        try:
            step.run(*call)
        finally:
            torch.set_autocast_enabled(kind, True)

    def _run_in_context(self, step: Step, *call: Any) -> None:
        with (
            torch.accelerator.device_index(self.device.index if self.switches_device else None),
            torch.profiler.record_function(step.label) if profiling() else contextlib.nullcontext(),
        ):
            self._run(step, *call)

    def _is_elsewhere(self) -> bool:
        return torch.accelerator.current_device_index() != self.device.index

    def forward(self, args: Any) -> Result:
        ready = not (profiling() or (self.switches_device and self._is_elsewhere()))
        empty = empty_on_current_gpu if ready and self.on_gpu else self._empty
        row_max = empty(*self.lse_layout) if self.returns_stats else None
        result = _new_tuple(Result, (empty(*self.out_layout), empty(*self.lse_layout), row_max))
        if not ready:
            self._run_in_context(self.forward_step, self.problem, args, result)
        elif self.autocast_type and torch.is_autocast_enabled(self.autocast_type):
            self._run(self.forward_step, self.problem, args, result)
        else:
            self.forward_step[0](self.problem, args, result)
        return result

    def backward(
        self, args: Any, result: Result, grad_out: Tensor | None, grad_lse: Tensor | None
    ) -> dict[str, Tensor]:
        if grad_out is None:
            grad_out = result.out.new_zeros(()).expand_as(result.out)
        if grad_lse is not None:
            grad_lse = in_memory(grad_lse, "the gradient of the LSE").contiguous()
        upstream = _new_tuple(Upstream, (in_memory(grad_out, "the output's gradient"), grad_lse))
        ready = not (profiling() or (self.switches_device and self._is_elsewhere()))
        empty = empty_on_current_gpu if ready and self.on_gpu else self._empty
        grads = {name: empty(*layout) for name, layout in self.grad_layouts.items()}
        run = self._run if ready else self._run_in_context
        run(self.backward_step, self._problem_for(args), args, result, upstream, grads)
        return grads

    def _problem_for(self, args: Any) -> Problem:
        """The problem that is true of saved tensors, which hooks may give back in other strides."""
        strides = _strides(self.tensors_of(args))
        if strides not in self._problems:
            twins = [None if t is None else meta_like(t) for t in self.tensors_of(args)]
            relaid = self.with_tensors(tuple(twins))
            self._problems[strides] = dataclasses.replace(self.problem, args=relaid, memo={})
        return self._problems[strides]


def row_sum(lse: Tensor, row_max: Tensor) -> Tensor:
    return torch.exp(lse - row_max.masked_fill(row_max == -math.inf, 0))
