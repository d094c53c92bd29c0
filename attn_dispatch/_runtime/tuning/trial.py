"""Runs every eligible kernel on one call's tensors, and times those whose results agree."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from attn_dispatch._contract.errors import describe
from attn_dispatch._contract.kernel import Result
from attn_dispatch._contract.tensors import is_quantized
from attn_dispatch._runtime.binding import Call
from attn_dispatch._runtime.plan import Plan, Saved, Step
from attn_dispatch._runtime.tuning import agreement, stopwatch
from attn_dispatch._runtime.tuning.agreement import LSE, OUT, Sketches
from attn_dispatch._select.choice import Verdict, pairs
from attn_dispatch._select.table import Contender, Timing
from attn_dispatch._select.tuning import LAST_RESORT, is_fallback, is_last_resort

# Past these the fallback would take seconds, and memory that the model may need.
_MOST_FALLBACK_FLOPS, _MOST_FALLBACK_ELEMENTS = 5e10, 1 << 28
_MOST_ELEMENTS_OF_UNKNOWN_COST = 1 << 22
_MOST_ELEMENTS_FOR_ERROR_BOUNDS = 1 << 20
_OUT_OF_MEMORY = "it ran out of memory"

_Runs = Mapping[Contender, Callable[[Plan], Any]]


class Inconclusive(Exception):
    """This call says nothing about the kernels, though a later one may."""


def _failure(error: Exception) -> Timing:
    """Not for `SystemExit`, which a signal handler may raise in the middle of any kernel."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Timing("failed", _OUT_OF_MEMORY)
    return Timing("failed", f"it raised {describe(error).splitlines()[0][:200]}")


def _poisoning(step: Step) -> Step:
    """Otherwise a buffer left unwritten could hold the results of the kernel before."""

    def run(*call: Any) -> None:
        for buffer in call[-1].values() if isinstance(call[-1], Mapping) else call[-1]:
            if buffer is not None:
                buffer.fill_(math.nan)
        step.run(*call)

    return step._replace(run=run)


def _under_saved_tensors_hooks() -> bool:
    try:
        with disable_saved_tensors_hooks("It raises if there are any."):
            return False
    except RuntimeError:
        return True


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """No autograd or autocast within, and the same random state after."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if _under_saved_tensors_hooks():  # A checkpoint would count what a kernel's autograd saves.
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        module = getattr(torch, device.type, None)
        if module is not None and hasattr(module, "get_rng_state"):
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def _random_like(tensor: Tensor) -> Tensor:
    source = torch.Generator(tensor.device).manual_seed(0)
    return torch.empty_like(tensor).normal_(generator=source)


class Trial:
    """`saved` comes with a backward that stands alone."""

    def __init__(self, plan: Plan, call: Call, args: Any, flops: int, saved: Saved | None) -> None:
        assert plan.choice.tuning is not None
        self.plan, self.call, self.args, self.saved = plan, call, args, saved
        self.candidates = plan.choice.tuning.candidates
        self.timings: dict[Contender, Timing] = {}
        self.logit = 0.0
        values = (getattr(args, name) for name in plan.spec.names("value"))
        self.elements = sum(tensor.numel() for tensor in values if tensor is not None)
        most = _MOST_FALLBACK_ELEMENTS if plan.spec.flops else _MOST_ELEMENTS_OF_UNKNOWN_COST
        self.is_large = flops > _MOST_FALLBACK_FLOPS or self.elements > most

    def run(self, host_time: bool) -> Mapping[Contender, Timing]:
        self.host_time = host_time
        try:
            with _undisturbed(self.plan.device):
                self.watch = stopwatch.Stopwatch(self.plan.device)
                forwards = dict.fromkeys(self._entrants("forward"), self._forward)
                self._contest(forwards, self._forward_sketches, least=0.0)
                self._backwards()
        except (torch.OutOfMemoryError, MemoryError):
            raise Inconclusive("there is too little free memory to compare them") from None
        return self.timings

    def _is_fallback(self, contender: Contender) -> bool:
        return is_fallback(self.candidates[contender], self.plan.conditions.catalog)

    def _entrants(self, direction: str) -> list[Contender]:
        """Those worth running, in the default order."""
        side = [c for c in self.candidates if c.direction == direction]
        for contender in side[1:]:
            if is_last_resort(self.candidates[contender]):
                self.timings[contender] = LAST_RESORT
        side = [c for c in side if c not in self.timings]
        for contender in side:
            is_default_with_rivals = contender is side[0] and len(side) > 1
            if self.is_large and self._is_fallback(contender) and not is_default_with_rivals:
                self.timings[contender] = Timing("skipped", "the call is too large for a fallback")
        return [c for c in side if c not in self.timings]

    def _plan_for(self, contender: Contender, poisoned: bool = False) -> Plan:
        # Each gets a memo of its own, since two kernels may use one key for different things.
        problem = replace(self.plan.problem, memo={})
        chosen: dict[str, Any] = {contender.direction: self.candidates[contender]}
        choice = replace(self.plan.choice, problem=problem, **chosen)
        plan = Plan(self.call, choice, self.plan.conditions)
        if poisoned:
            plan.forward_step = _poisoning(plan.forward_step)
            plan.backward_step = _poisoning(plan.backward_step)
        return plan

    def _forward(self, plan: Plan) -> Result:
        return plan.forward(self.args)

    def _forward_sketches(self, verdict: Verdict, result: Result) -> Sketches:
        assert verdict.kernel is not None
        sketches = {OUT: agreement.sketch(result.out)}
        if verdict.kernel.private_lse or "return_lse" in verdict.kernel.options:
            sketches[LSE] = result.lse.reshape(-1, 1)
        if result.row_max is not None:
            sketches["the row maximum"] = result.row_max.clamp(min=-1).reshape(-1, 1)
        return sketches

    def _backward_sketches(self, verdict: Verdict, grads: Mapping[str, Tensor]) -> Sketches:
        return {f"the gradient of `{name}`": agreement.sketch(g) for name, g in grads.items()}

    def _partner(self, backward: Contender) -> Contender | None:
        """The forward that it would most likely follow."""
        trusted = [
            forward
            for forward, verdict in self.candidates.items()
            if forward.direction == "forward"
            and self.timings[forward].status == "timed"
            and pairs(verdict, self.candidates[backward])
        ]
        return min(trusted, key=lambda f: (self._is_fallback(f), self.timings[f].ms), default=None)

    def _backwards(self) -> None:
        results: dict[Contender | None, Result] = {}
        if self.saved is not None:
            results[None] = Result(self.saved[0], self.saved[1].contiguous())
        partners = {}
        for backward in self._entrants("backward"):
            partner = self._partner(backward)
            if partner is not None and partner not in results:
                results[partner] = self._forward(self._plan_for(partner))._replace(row_max=None)
            if partner in results:
                partners[backward] = results[partner]
            else:
                self.timings[backward] = Timing("skipped", "no timed forward pairs with it")
        if not partners:
            return
        out, lse, _ = next(iter(results.values()))
        self.logit = agreement.largest_logit(lse)
        if self.saved is not None:
            upstream = self.saved[2:]
        else:
            # The true gradient comes only after the forward has been chosen.
            unjudged = agreement.beyond_the_range(lse)
            grad_lse = (
                _random_like(lse).masked_fill_(unjudged, 0) if self.plan.returns_lse else None
            )
            upstream = _random_like(out).masked_fill_(unjudged[..., None], 0), grad_lse
        least = agreement.gradient_terms(self.plan.spec, self.args, out, upstream[0]) / 2

        def backward_after(result: Result, plan: Plan) -> Mapping[str, Tensor]:
            return plan.backward(self.args, result, *upstream)

        runs = {c: functools.partial(backward_after, result) for c, result in partners.items()}
        self._contest(runs, self._backward_sketches, least)

    def _contest(
        self, runs: _Runs, sketch: Callable[[Verdict, Any], Sketches], least: float
    ) -> None:
        """Check and time the kernels of one direction."""
        if not runs:
            return
        sketches = {}
        for contender, run in runs.items():
            try:
                results = run(self._plan_for(contender, poisoned=True))
                self.watch.wait()
            except Exception as error:
                self.timings[contender] = _failure(error)
                continue
            sketches[contender] = sketch(self.candidates[contender], results)
            del results
        trusted = self._agreeing(sketches, least) if sketches else []
        sketches.clear()
        steps = {c: functools.partial(runs[c], self._plan_for(c)) for c in trusted}
        self.timings |= stopwatch.race(self.watch, steps, self.host_time, _failure)
        if any(self.timings[contender].status == "timed" for contender in runs):
            for fallback in filter(self._is_fallback, runs):
                if self.timings[fallback].reason == _OUT_OF_MEMORY:  # Nobody needs to hear of it.
                    self.timings[fallback] = Timing("skipped", _OUT_OF_MEMORY)
            return
        # A shortage of memory may pass, and must not leave the call on the fallback for good.
        short = any(self.timings[contender].reason == _OUT_OF_MEMORY for contender in runs)
        direction = next(iter(runs)).direction
        if short or len(runs) == sum(c.direction == direction for c in self.candidates):
            causes = (f"{c.direction} on {c.label}: {self.timings[c].reason}" for c in runs)
            raise Inconclusive("; ".join(causes))

    def _agreeing(
        self, sketches: Mapping[Contender, Sketches], least: float
    ) -> Sequence[Contender]:
        """Those that agree with the judge: the fallback, or else the one that most agree with."""
        sound = [contender for contender in sketches if agreement.is_finite(sketches[contender])]
        if not sound:
            raise Inconclusive("every kernel gives NaN or infinity on this data")
        exact = [c for c in sketches if not getattr(self.candidates[c].kernel, "error_rule", None)]
        best_placed = [c for c in exact if self._is_fallback(c)] or exact or sound
        # The NaN may be the data's, and a kernel that hides it must not judge the others.
        if not (judges := [c for c in best_placed if c in sound]):
            raise Inconclusive(f"{best_placed[0].label} gives NaN or infinity on this data")
        logits = (agreement.largest_logit(sketches[c][LSE]) for c in judges if LSE in sketches[c])
        self.logit = next(logits, self.logit)
        spec, is_small = self.plan.spec, self.elements <= _MOST_ELEMENTS_FOR_ERROR_BOUNDS
        values = [n for n in spec.names("value") if isinstance(getattr(self.args, n), Tensor)]
        alike = [
            f"the gradient of `{n}`" for n in values if not is_quantized(getattr(self.args, n))
        ]

        def objection(contender: Contender, judge: Contender) -> str:
            kernel = self.candidates[contender].kernel
            if contender is judge or kernel is None:
                return ""
            allowed = agreement.allowance(kernel, spec, self.args, self.logit, is_small)
            return agreement.difference(sketches[contender], sketches[judge], allowed, alike, least)

        objections = {judge: {c: objection(c, judge) for c in sketches} for judge in judges}
        judge = min(judges, key=lambda j: sum(map(bool, objections[j].values())))
        for contender, text in objections[judge].items():
            if text:
                self.timings[contender] = Timing("failed", f"against {judge.label}, {text}")
        return [contender for contender, text in objections[judge].items() if not text]
