"""Carries the conditions of a choice through traced code, from a forward to its backward.

Code compiled for CUDA graphs holds them as a string, its pin, and guards on it. Any other traced
forward chooses when it runs, and returns a ticket: a number for its conditions.
"""

import ast
import functools
import hashlib

import torch
from torch import Tensor

from attn_dispatch._select import override, registry
from attn_dispatch._select.override import Conditions

_ticketed: list[Conditions] = []
_tickets: dict[Conditions, int] = {}
_catalogs: dict[str, registry.Catalog] = {}

uncapturable: frozenset[tuple[str, str]] = frozenset()
"""Calls, as op and structure, that were compiled for a CUDA graph and at other sizes got a kernel
that cannot be in one. It is part of the pin, so an addition has them compiled again."""


def ticket_for(conditions: Conditions) -> Tensor:
    if (number := _tickets.get(conditions)) is None:
        with registry.lock:
            _ticketed.append(conditions)
            number = _tickets[conditions] = len(_ticketed) - 1
    return torch.full((), number, device="cpu")


def conditions_of(token: Tensor | str) -> Conditions:
    """What a ticket or a pin stands for."""
    if isinstance(token, Tensor):
        return _ticketed[int(token)]
    request, deterministic, _, digest = _fields(token)
    return Conditions(request, deterministic, _catalogs.get(digest) or registry.catalog())


def checks_device_values(pin: str) -> bool:
    return bool(_fields(pin)[2])


def mark_uncapturable(op: str, structure: str) -> None:
    global uncapturable
    with registry.lock:
        uncapturable |= {(op, structure)}


_fields = functools.lru_cache(maxsize=256)(ast.literal_eval)


@functools.lru_cache(maxsize=256)
def _pin(conditions: Conditions, checks_values: bool, excluded: frozenset[tuple[str, str]]) -> str:
    # The pin also keys torch's caches on disk, so it covers all that decides what gets traced.
    catalog = conditions.catalog
    if catalog.measuring:  # Unpinned calls run between CUDA graphs, where they can be timed.
        return ""
    plugins = [(plugin.name, plugin.origin, plugin.serial) for plugin in catalog.plugins]
    kernels = [kernel.capturable for b in catalog.backends().values() for kernel in b.kernels]
    facts = repr(
        (plugins, kernels, sorted(catalog.withheld), sorted(excluded), catalog.table.digest)
    )
    digest = hashlib.blake2b(facts.encode(), digest_size=8).hexdigest()
    _catalogs[digest] = catalog
    return repr((conditions.request, conditions.deterministic, checks_values, digest))


def __getattr__(name: str) -> str:
    """`pins.current` is the pin of the conditions in force.

    Dynamo cannot trace a context variable, but it reads a module's attribute anew in its guards.
    """
    if name != "current":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _pin(override.conditions(), override.checks_device_values(), uncapturable)
