"""Chooses among the eligible kernels by their measured times."""

from collections.abc import Sequence
from dataclasses import replace

from attn_dispatch._contract.kernel import Problem
from attn_dispatch._select import registry, subjects
from attn_dispatch._select.choice import Tuning, Verdict, pairs
from attn_dispatch._select.override import Conditions, parse

SMALLEST_GAIN = 0.02
"""Of the default's time. Two runs differ by about this much, however quiet each of them is."""

Pair = tuple[Verdict | None, Verdict | None]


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


def _is_risky(pair: Pair, default: Pair, problem: Problem, catalog: registry.Catalog) -> bool:
    """Whether it could fail on other data, or in a capture, where the default would not."""
    for own, other in zip(pair, default, strict=True):
        if own and other and own.kernel and other.kernel and own is not other:
            waits = own.kernel.capturable is False and other.kernel.capturable is not False
            if is_last_resort(own) or (waits and problem.device.type == "cuda"):
                return True
    forward, backward = pair
    if forward is None or backward is None or forward is default[0]:
        return False
    # A fast backward trusts the LSE, and the fallback rounds its scores otherwise.
    return is_fallback(forward, catalog) and not is_fallback(backward, catalog)


def _best(possible: Sequence[Pair], problem: Problem, conditions: Conditions) -> Pair:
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
            _is_risky(pair, default, problem, conditions.catalog),
            statuses.count("skipped"),
            sum(_charged_ms(own, other) for own, other in both),
        )

    return min(possible, key=demerits)


def reordered(
    problem: Problem, conditions: Conditions, forwards: list[Verdict], backwards: list[Verdict]
) -> tuple[list[Verdict], list[Verdict], Tuning | None]:
    """The verdicts with their times and the best pair in front, if the table has an entry."""
    catalog = conditions.catalog
    if not (catalog.table.entries or catalog.measuring):
        return forwards, backwards, None
    possible = _possible_pairs(forwards, backwards)
    if not possible:
        return forwards, backwards, None
    eligible = {id(verdict) for pair in possible for verdict in pair}
    candidates = {
        subjects.contender(verdict, catalog): verdict
        for verdict in (*forwards, *backwards)
        if id(verdict) in eligible
    }
    subject = subjects.subject(problem, candidates)
    kernels = (k for backend in catalog.backends().values() for k in backend.kernels_by_id)
    present = {(k.direction, k.label) for k in kernels if k.op == problem.op}
    entry, misfit = catalog.table.look_up(subject, present)
    tuning = Tuning(subject, candidates, entry, misfit)
    if entry is None:
        return forwards, backwards, tuning
    timed = {id(v): replace(v, timing=entry.timing(c)) for c, v in candidates.items()}
    forwards, backwards = ([timed.get(id(v), v) for v in side] for side in (forwards, backwards))
    possible = _possible_pairs(forwards, backwards)
    forward, backward = best = _best(possible, problem, conditions)
    changes = tuple(
        f"{own.label} over {default.label} for the {own.direction}"
        for own, default in zip(best, possible[0], strict=True)
        if own and default and own is not default
    )
    forwards.sort(key=lambda verdict: verdict is not forward)
    backwards.sort(key=lambda verdict: verdict is not backward)
    return forwards, backwards, tuning._replace(changes=changes)
