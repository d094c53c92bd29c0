"""Which backends a call may use: `backend=`, then `use_backend`, then the environment."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from attn_dispatch._contract.checks import shown, suggestion
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._select import registry

BackendNames = str | Sequence[str]
Request = str | tuple[str, ...] | None

_override: ContextVar[Request] = ContextVar("attn_dispatch_backend", default=None)


def _variable(name: str) -> Callable[[], Any]:
    """A reader of an environment variable, which gives bytes, a string or None."""
    original: Any = os.environ
    if not hasattr(original, "_data"):
        return lambda: os.environ.get(name)
    # os.environ.get raises and catches for an unset variable, a tenth of a call's whole cost.
    key, data = original.encodekey(name), original._data
    return lambda: data.get(key) if os.environ is original else os.environ.get(name)


_backend_variable = _variable("ATTN_DISPATCH_BACKEND")
_check_variable = _variable("ATTN_DISPATCH_CHECK")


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
    value = _check_variable()
    return bool(value) and os.fsdecode(value).strip().lower() not in ("", "0", "false", "off", "no")


def requested(backend: object) -> Request:
    """The override in force, not yet parsed."""
    if backend is None:
        override = _override.get()
        if override is not None:
            return override
        value = _backend_variable()
        return (os.fsdecode(value).strip() or None) if value else None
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
