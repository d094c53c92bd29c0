"""Runs one case on one backend and compares it with the op's dense formula."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import dropout
from attn_dispatch._contract.approximation import ErrorBounds, ErrorRule, Quantization
from attn_dispatch._contract.case import Case, Maker
from attn_dispatch._contract.tensors import accumulation_dtype, is_quantized
from attn_dispatch._runtime import binding, dispatch, torch_private
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._select import registry
from attn_dispatch._select.choice import Choice
from attn_dispatch.testing._accuracy import Expected, assert_accurate, assert_zero, largest_logit
from attn_dispatch.testing._quantization import quantization_bounds
from attn_dispatch.testing._sandbox import poisoned_memory

_DROPOUT_SEED = 7


def dense(op: str, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Output and LSE by the op's plain formula, in the inputs' dtype. For small inputs.

    Where the formula overflows fp16 on its way, the results are those of fp32, rounded.
    """
    spec = registry.op_spec(op)
    plain_args = kernel_args(op, binding.bind(spec, args, kwargs))
    out, lse = spec.dense(plain_args)
    if out.dtype != torch.float16 or out.is_meta:
        return out, lse
    # The accuracy rule calls `spec.dense` itself, so this does not move its bar.
    values = {name: getattr(plain_args, name) for name in spec.names("value", "bias")}
    widened = {n: t.float() for n, t in values.items() if t is not None and t.dtype == out.dtype}
    with torch.autocast(out.device.type, enabled=False):
        wide_out, wide_lse = spec.dense(plain_args._replace(**widened))
    pairs = ((out, wide_out), (lse, wide_lse))
    if all(torch.equal(narrow.isfinite(), wide.isfinite()) for narrow, wide in pairs):
        return out, lse
    return wide_out.to(out.dtype), wide_lse


def _wide_products() -> contextlib.AbstractContextManager[Any]:
    """16-bit matmuls as a GPU does them: in fp32, rounded once. A CPU's own are very slow."""
    if torch_private.DispatchMode is None:
        return contextlib.nullcontext()

    class WideProducts(torch_private.DispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.ops.aten.bmm.default:
                return func(args[0].float(), args[1].float()).to(args[0].dtype)
            return func(*args, **(kwargs or {}))

    return WideProducts()


@contextlib.contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _first_changed(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> str | None:
    pairs = [(tensor.detach(), before[name]) for name, tensor in now.items()]
    same = [((a == b) | ((a != a) & (b != b))).all() for a, b in pairs]
    flags = torch.stack([flag.to(same[0].device) for flag in same]).tolist()
    return next((name for name, flag in zip(now, flags, strict=True) if not flag), None)


def _stated_errors(rule: ErrorRule, args: Any, exact: Mapping[str, Tensor]) -> dict[str, Tensor]:
    bounds = quantization_bounds(rule, args) if isinstance(rule, Quantization) else rule(args)
    if not isinstance(bounds, ErrorBounds):
        raise AssertionError(f"error_rule gave a {type(bounds).__name__}; expected ErrorBounds")
    stated = {}
    for name, bound in bounds._asdict().items():
        if bound is None and name == "typical_out":
            continue
        like = exact[name.removeprefix("typical_")]
        try:
            stated[name] = torch.as_tensor(bound).to(like).expand_as(like)
        except (RuntimeError, TypeError):
            wanted = f"a tensor that broadcasts to {list(like.shape)}"
            raise AssertionError(f"error_rule gave a wrong `{name}`; expected {wanted}") from None
        if not bool(((stated[name] >= 0) & stated[name].isfinite()).all()):
            raise AssertionError(f"error_rule's `{name}` is negative or not finite somewhere")
    return stated | {"row_max": stated["lse"]}


class Trial:
    """A case's data, with what it takes to run it and to judge the results."""

    def __init__(self, op: str, case: Case, make: Maker, *, train: bool) -> None:
        self.deterministic = False
        """Whether kernels are chosen and run under `torch.use_deterministic_algorithms`."""
        self.error_rule: ErrorRule | None = None
        """That of the kernel on trial."""
        self.spec, self.case, self.make = registry.op_spec(op), case, make
        self.call = dict(case.build(make))
        self.wanted = [
            name
            for name in (self.spec.names("value", "bias") if train else ())
            if self.call.get(name) is not None
            and name not in case.frozen
            and not is_quantized(self.call[name])
        ]
        for name in self.wanted:
            self.call[name] = self.call[name].detach().requires_grad_()
        self.upstream: list[Tensor] = []
        if train:
            self.call.pop("return_stats", None)
            shape = self.spec.result_shape(self.call)
            padded = case.padded_queries(self.call) if case.padded_queries else None
            grad_out = make.randn(*shape)
            if padded is not None:
                grad_out.masked_fill_(padded[..., None], math.nan)
            self.upstream = [case.grad_out(grad_out) if case.grad_out else grad_out]
            if case.lse_gradient:
                self.call["return_lse"] = True
                self.upstream.append(make.randn(*shape[:-1]).to(accumulation_dtype(make.dtype)))
                if padded is not None:
                    self.upstream[1].masked_fill_(padded, math.nan)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.call.items() if isinstance(value, Tensor)}

    def explain(self, backend: Sequence[str], **changes: Any) -> Choice:
        with _determinism(self.deterministic):
            return dispatch.explain(self.spec.name, **self.call | changes, backend=backend)

    def run(self, backend: Sequence[str]) -> dict[str, Tensor]:
        with _determinism(self.deterministic):
            returned = dispatch.call(self.spec.name, **self.call, backend=backend)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        names = ("out", "row_max", "row_sum") if len(outputs) == 3 else ("out", "lse")
        results = {name: t.detach() for name, t in zip(names, outputs, strict=False)}
        if self.wanted:
            inputs = [self.call[name] for name in self.wanted]
            grads = torch.autograd.grad(outputs, inputs, self.upstream)
            results |= {f"grad_{n}": grad for n, grad in zip(self.wanted, grads, strict=True)}
        return results

    def run_watched(self, backend: Sequence[str]) -> dict[str, Tensor]:
        """Run on poisoned memory, and see that the inputs come back unchanged."""
        watched = self.tensors() | {f"upstream {n}": t for n, t in enumerate(self.upstream)}
        before = {name: tensor.detach().clone() for name, tensor in watched.items()}
        self._seed_dropout()
        with poisoned_memory():
            results = self.run(backend)
        if name := _first_changed(watched, before):
            raise AssertionError(f"the input `{name}` was modified")
        return results

    def _seed_dropout(self) -> None:
        if self.call.get("dropout_p"):
            torch.manual_seed(_DROPOUT_SEED)

    def _formula(self, *, exact: bool) -> dict[str, Tensor]:
        # Few accelerators have fp64.
        device = self.make.device if self.make.device.type == "cuda" else torch.device("cpu")
        call = dict(self.call)
        for name, tensor in self.tensors().items():
            moved = tensor.detach().to(device)
            widens = exact and moved.is_floating_point() and not is_quantized(moved)
            call[name] = moved.double() if widens else moved
            call[name].requires_grad_(name in self.wanted)
        self._seed_dropout()
        seed = dropout.draw_seed(self.make.device).to(device) if call.get("dropout_p") else None
        args = kernel_args(self.spec.name, call, seed)
        outputs = self.spec.dense(args)
        values = {"out": outputs[0].detach(), "lse": outputs[1].detach()}
        if call.get("return_stats") and self.spec.row_max:
            values["row_max"] = self.spec.row_max(args)
        if exact and self.error_rule is not None:
            stated = _stated_errors(self.error_rule, args, values)
            values |= {f"stated_{name}": bound for name, bound in stated.items()}
        if not self.wanted:
            return values

        def gradients(prefix: str, of: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
            inputs = [call[name] for name in self.wanted]
            grads = torch.autograd.grad(
                of, inputs, upstream, retain_graph=True, materialize_grads=True
            )
            values.update({prefix + name: g for name, g in zip(self.wanted, grads, strict=True)})

        upstream = [g.to(device).to(t.dtype) for g, t in zip(self.upstream, outputs, strict=False)]
        gradients("grad_", outputs[: len(upstream)], upstream)
        if exact:
            # The softmax's backward subtracts `out . grad_out` from each row. That term reaches
            # the inputs just as a gradient of the LSE does.
            gradients("cancelling_grad_", outputs[1:], [(values["out"] * upstream[0]).norm(dim=-1)])
        return values

    def judge(self, results: Mapping[str, Tensor]) -> None:
        exact = self._formula(exact=True)
        narrow_on_cpu = exact["out"].is_cpu and self.make.dtype.itemsize == 2
        with _wide_products() if narrow_on_cpu else contextlib.nullcontext():
            plain = self._formula(exact=False)
        logit, empty = largest_logit(exact["lse"]), exact["lse"] == -math.inf
        exact["cancelling_out"] = torch.full_like(exact["out"], self.case.cancelling)
        compared = dict(results)
        if "row_sum" in compared:
            compared["lse"] = compared["row_max"] + compared.pop("row_sum").log()
        for name, result in compared.items():
            cancelling, dtype = exact.get(f"cancelling_{name}"), self.make.dtype
            if name in ("lse", "row_max"):
                cancelling, dtype = torch.ones_like(exact[name]), accumulation_dtype(dtype)
            elif torch.finfo(result.dtype).eps > torch.finfo(dtype).eps:
                dtype = result.dtype  # A bias may be coarser than the values.
            stated = exact.get(f"stated_{name}"), exact.get(f"stated_typical_{name}")
            expected = Expected(exact[name], plain[name], cancelling, dtype, logit, *stated)
            assert_accurate(name, result, expected)
        for name in ("out", f"grad_{self.spec.tensors[0].name}"):
            if name in results and results[name].shape[:-1] == empty.shape:
                assert_zero(name, results[name], empty, "for a query with no key")
        for name in self.wanted:
            padding = self.call[name].detach().isnan()
            assert_zero(f"grad_{name}", results[f"grad_{name}"], padding, "on padding")
        # Known values are asserted to within an exact kernel's roundings.
        if self.case.expect is not None and self.error_rule is None:
            self.case.expect(self.call, results)

    def assert_repeats(self, backend: Sequence[str], results: Mapping[str, Tensor]) -> None:
        if name := _first_changed(self.run_watched(backend), results):
            raise AssertionError(f"{name} differs between runs of a deterministic kernel")

    def assert_replays(self, backend: Sequence[str]) -> None:
        """Capture a CUDA graph, which fails on a sync or a wrong stream, and replay on new data."""
        stream = torch.cuda.Stream(self.make.device)
        stream.wait_stream(torch.cuda.current_stream(self.make.device))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.make.device), torch.cuda.stream(stream):
            self.run(backend)
            with torch.cuda.graph(graph, stream=stream):
                results = self.run(backend)
        second = self.case.build(Maker(self.make.dtype, self.make.device, second=True))
        for name, tensor in self.tensors().items():
            tensor.detach().copy_(second[name])
        graph.replay()
        try:
            self.judge(results)
        except AssertionError as error:
            raise AssertionError(f"after a CUDA graph replay, {error}") from None
