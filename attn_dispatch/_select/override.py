"""Which backends a call may use: `backend=`, then `use_backend`, then the environment."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from attn_dispatch._contract.checks import shown, suggestion
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._select import registry

BackendNames = str | Sequence[str]
"""Such as "sm90", "sm90,triton" or `["sm90", "triton"]`."""
Request = str | tuple[str, ...] | None

_override: ContextVar[Request] = ContextVar("attn_dispatch_backend", default=None)

_BACKEND, _CHECK = "ATTN_DISPATCH_BACKEND", "ATTN_DISPATCH_CHECK"

# os.environ.get raises and catches for an unset variable, a tenth of a call's whole cost. So while
# `os.environ` is the original, its own table says whether there is anything to read.
_original: Any = os.environ if hasattr(os.environ, "_data") else None
_table = getattr(_original, "_data", {})
_BACKEND_KEY, _CHECK_KEY = map(getattr(_original, "encodekey", str), (_BACKEND, _CHECK))


class Conditions(NamedTuple):
    """All that a choice depends on besides the problem. Equal ones give the same kernels."""

    request: Request
    deterministic: bool
    catalog: registry.Catalog


def narrowed(ambient: Conditions, backend: object) -> Conditions:
    """The conditions for a call with this `backend` argument, made under `ambient`."""
    return ambient if backend is None else ambient._replace(request=requested(backend))


def conditions(backend: object = None) -> Conditions:
    """Those in force, for a call with this `backend` argument."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Conditions(requested(backend), deterministic, registry.catalog())


def checks_device_values() -> bool:
    if os.environ is _original and _CHECK_KEY not in _table:
        return False
    return os.environ.get(_CHECK, "").strip().lower() not in ("", "0", "false", "off", "no")


def requested(backend: object) -> Request:
    """The override in force, not yet parsed."""
    if backend is None:
        override = _override.get()
        if override is not None:
            return override
        if os.environ is _original and _BACKEND_KEY not in _table:
            return None
        return os.environ.get(_BACKEND, "").strip() or None
    if isinstance(backend, str):
        return backend
    if isinstance(backend, list | tuple) and all(isinstance(name, str) for name in backend):
        return tuple(backend)
    raise InvalidInputError(f"`backend` is {shown(backend)}; expected a name or a list of names.")


def parse(request: Request, catalog: registry.Catalog | None = None) -> tuple[str, ...] | None:
    """The allowed names in order of preference, or None for the automatic choice."""
    if request is None:
        return None
    text = request if isinstance(request, str) else ",".join(request)
    names = tuple(dict.fromkeys(filter(None, "".join(text.lower().split()).split(","))))
    catalog = catalog or registry.catalog()
    set_aside = (plugin.name for plugin in catalog.plugins if plugin.failure)
    known = list(dict.fromkeys([*catalog.backends(), *set_aside]))
    for name in names or ("",):
        if name not in known:
            raise InvalidInputError(
                f"unknown backend {name!r} in `backend`, `use_backend` or ATTN_DISPATCH_BACKEND; "
                f"expected one of {', '.join(known)}.{suggestion(name, known)}"
            )
    return names


@contextlib.contextmanager
def use_backend(backend: BackendNames | None) -> Iterator[None]:
    """Allow only this backend, or these in order, within the block, in this thread or task.

    None lifts an enclosing `use_backend`. Wrap compiled code from outside. The block does not
    reach an activation checkpoint's recomputation; pass `backend=` there.
    """
    token = _override.set(None if backend is None else parse(requested(backend)))
    try:
        yield
    finally:
        _override.reset(token)
