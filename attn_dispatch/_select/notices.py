"""Tells the user about choices: in the log, and by warnings."""

import inspect
import logging
import warnings
from collections.abc import Iterator

from attn_dispatch._contract.errors import BackendWarning
from attn_dispatch._select.choice import Choice, Verdict
from attn_dispatch._select.override import Conditions, parse

_LIBRARIES = ("attn_dispatch", "torch")
_MOST_LOGGED = 4096

logger = logging.getLogger("attn_dispatch")
_warned: set[str] = set()
_logged: dict[str, None] = {}


def _outran_a_rival(chosen: Verdict, choice: Choice) -> bool:
    times = [v.ms for v in choice.verdicts if v.direction == chosen.direction and v.ms is not None]
    return len(times) > 1 and chosen.ms == min(times)


def _slow_causes(choice: Choice, conditions: Conditions) -> Iterator[str]:
    problem, allowed = choice.problem, parse(conditions.request, conditions.catalog)
    for verdict in choice.verdicts:
        if verdict.broken:
            yield f"the backend {verdict.backend!r} is not used: {verdict.reasons[0]}"
    for chosen in filter(None, (choice.forward, choice.backward)):
        asked_for = allowed is not None and allowed[0] == chosen.backend
        if problem.device.type == "cpu" or asked_for or _outran_a_rival(chosen, choice):
            continue
        if not conditions.catalog.backends()[chosen.backend].fallback:
            continue
        others = [v for v in choice.verdicts if v.direction == chosen.direction and v is not chosen]
        rivals = [v for v in others if v.reasons]
        declined = [v for v in rivals if v.suits_device and not v.broken]
        if declined or not any(v.broken and v.suits_device for v in rivals):
            causes = [f"{v.backend} {v.reasons[0]}" for v in declined]
            causes += [f"{v.backend} comes after it for this call" for v in others if not v.reasons]
            why = "; ".join(dict.fromkeys(causes))
            yield (
                f"the {chosen.direction} of {problem.op} on {problem.device} runs on the slow "
                f"{chosen.backend!r} backend: {why or 'no other backend has a kernel for it there'}"
            )


def callers_level() -> int:
    """The stack level, for the function that asks, of the nearest code outside us and torch."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return level


def _log(choice: Choice) -> None:
    chosen = [f"{v.direction} on {v.label}" for v in (choice.forward, choice.backward) if v]
    message = f"{choice.summary}; {', '.join(chosen)}"
    if message not in _logged:
        if len(_logged) >= _MOST_LOGGED:
            del _logged[next(iter(_logged))]
        _logged[message] = None
        logger.debug("%s", message)


def announce(choice: Choice, conditions: Conditions) -> None:
    """Log a choice that is about to run, and warn if it is slow. Each is said once."""
    if logger.isEnabledFor(logging.DEBUG):
        _log(choice)
    for cause in _slow_causes(choice, conditions):
        if cause not in _warned:
            _warned.add(cause)
            warnings.warn(f"attn_dispatch: {cause}", BackendWarning, stacklevel=callers_level())
