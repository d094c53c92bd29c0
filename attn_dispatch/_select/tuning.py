"""Chooses among the eligible kernels by their measured times."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from attn_dispatch._contract.kernel import Problem
from attn_dispatch._select import registry, subjects
from attn_dispatch._select.choice import Tuning, Verdict, pairs
from attn_dispatch._select.override import Conditions, parse
from attn_dispatch._select.table import Subject, Timing

SMALLEST_GAIN = 0.02
"""Of the default's time. Two runs differ by about this much, however quiet each of them is."""

LAST_RESORT = Timing("skipped", "it is a last resort for this call")

Pair = tuple[Verdict | None, Verdict | None]
Outcome = tuple[Sequence[Verdict], Sequence[Verdict], Tuning | None]


def is_last_resort(verdict: Verdict) -> bool:
    """Ranked below the fallback for this very problem, as where its scores could overflow."""
    return verdict.kernel is not None and callable(verdict.kernel.rank) and verdict.rank < 0


def is_fallback(verdict: Verdict, catalog: registry.Catalog) -> bool:
    return catalog.backends()[verdict.backend].fallback


def _possible_pairs(forwards: Sequence[Verdict], backwards: Sequence[Verdict]) -> list[Pair]:
    """In the default order. `forwards` is empty only for a backward that stands alone."""
    fronts: list[Verdict | None] = [f for f in forwards if not f.reasons] if forwards else [None]
    if not backwards:
        return [(f, None) for f in fronts if f]
    return [(f, b) for f in fronts for b in backwards if pairs(f, b)]


def _charged_ms(verdict: Verdict, default: Verdict) -> float:
    """Its time, plus the margin by which it must beat the default."""
    own, other = verdict.timing, default.timing
    assert own is not None and other is not None
    if verdict is default:
        return own.ms
    return own.ms + max(SMALLEST_GAIN * other.ms, own.noise_ms + other.noise_ms)


def _is_risky(pair: Pair, default: Pair, device_type: str, catalog: registry.Catalog) -> bool:
    """Whether it could fail on other data, or in a capture, where the default would not."""
    for own, other in zip(pair, default, strict=True):
        if own and other and own.kernel and other.kernel and own is not other:
            waits = own.kernel.capturable is False and other.kernel.capturable is not False
            if is_last_resort(own) or (waits and device_type == "cuda"):
                return True
    forward, backward = pair
    if forward is None or backward is None or forward is default[0]:
        return False
    # A fast backward trusts the LSE, and the fallback rounds its scores otherwise.
    return is_fallback(forward, catalog) and not is_fallback(backward, catalog)


def _best(possible: Sequence[Pair], device_type: str, conditions: Conditions) -> Pair:
    default = possible[0]
    trusted = (p for p in possible if all(v.ms is not None for v in p if v))
    to_beat = next(trusted, default)
    allowed = parse(conditions.request, conditions.catalog)

    def demerits(pair: Pair) -> tuple[float, ...]:
        both = [(own, other) for own, other in zip(pair, to_beat, strict=True) if own and other]
        statuses = [own.timing.status for own, _ in both if own.timing]
        return (
            statuses.count("failed"),
            *(allowed.index(own.backend) for own, _ in both if allowed),
            _is_risky(pair, default, device_type, conditions.catalog),
            statuses.count("skipped"),
            sum(_charged_ms(own, other) for own, other in both),
        )

    return min(possible, key=demerits)


@functools.lru_cache(maxsize=256)  # A length that grows is a new problem at every step.
def _reordered(
    op: str,
    device_type: str,
    name: tuple[str, str, str],
    conditions: Conditions,
    forwards: Sequence[Verdict],
    backwards: Sequence[Verdict],
) -> Outcome:
    catalog, possible = conditions.catalog, _possible_pairs(forwards, backwards)
    if not possible:
        return forwards, backwards, None
    eligible = {id(verdict) for pair in possible for verdict in pair}
    candidates = {
        subjects.contender(verdict, catalog): verdict
        for verdict in (*forwards, *backwards)
        if id(verdict) in eligible
    }
    subject = Subject(*name, tuple(sorted(candidates)))
    kernels = (k for backend in catalog.backends().values() for k in backend.kernels_by_id)
    present = {(k.direction, k.label) for k in kernels if k.op == op}
    entry, misfit = catalog.table.look_up(subject, present)
    for contender, verdict in candidates.items():
        # What made it one, such as a large `scale`, need not be part of the subject.
        if entry and entry.timing(contender) == LAST_RESORT and not is_last_resort(verdict):
            entry, misfit = None, f"it has no time for the {verdict.direction} on {verdict.label}"
    if entry is None:
        return forwards, backwards, Tuning(subject, candidates, None, misfit)
    timed = {id(v): replace(v, timing=entry.timing(c)) for c, v in candidates.items()}
    forwards, backwards = ([timed.get(id(v), v) for v in side] for side in (forwards, backwards))
    possible = _possible_pairs(forwards, backwards)
    forward, backward = best = _best(possible, device_type, conditions)
    changes = tuple(
        f"{own.label} over {default.label} for the {own.direction}"
        for own, default in zip(best, possible[0], strict=True)
        if own and default and own is not default
    )
    return (
        sorted(forwards, key=lambda verdict: verdict is not forward),
        sorted(backwards, key=lambda verdict: verdict is not backward),
        Tuning(subject, candidates, entry, misfit, changes),
    )


def reordered(
    problem: Problem,
    conditions: Conditions,
    forwards: Sequence[Verdict],
    backwards: Sequence[Verdict],
) -> Outcome:
    """The verdicts with their times and the best pair in front, if the table has an entry."""
    if not (conditions.catalog.table.entries or conditions.catalog.measuring):
        return forwards, backwards, None
    name, sides = subjects.name(problem), (tuple(forwards), tuple(backwards))
    return _reordered(problem.op, problem.device.type, name, conditions, *sides)
