"""Which backends a call may use: `backend=`, then `use_backend`, then the environment."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from attn_dispatch._contract.checks import shown, suggestion
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._select import registry

BackendNames = str | Sequence[str]
Request = str | tuple[str, ...] | None

_override: ContextVar[Request] = ContextVar("attn_dispatch_backend", default=None)

# os.environ.get raises and catches for an unset variable, a tenth of a call's whole cost.
_environment = os.environ._data  # type: ignore[attr-defined]
_BACKEND = os.environ.encodekey("ATTN_DISPATCH_BACKEND")
_CHECK = os.environ.encodekey("ATTN_DISPATCH_CHECK")


def checks_device_values() -> bool:
    value = _environment.get(_CHECK)
    return bool(value) and os.fsdecode(value).strip().lower() not in ("", "0", "false", "off", "no")


def requested(backend: object) -> Request:
    """The override in force, not yet parsed."""
    if backend is None:
        override = _override.get()
        if override is not None:
            return override
        value = _environment.get(_BACKEND)
        return (os.fsdecode(value).strip() or None) if value else None
    if isinstance(backend, str):
        return backend
    if isinstance(backend, list | tuple) and all(isinstance(name, str) for name in backend):
        return tuple(backend)
    raise InvalidInputError(f"`backend` is {shown(backend)}; expected a name or a list of names.")


def parse(request: Request) -> tuple[str, ...] | None:
    """The allowed names in order of preference, or None for the automatic choice."""
    if request is None:
        return None
    text = request if isinstance(request, str) else ",".join(request)
    names = tuple(dict.fromkeys(filter(None, "".join(text.lower().split()).split(","))))
    set_aside = (plugin.name for plugin in registry.plugins() if plugin.failure)
    known = list(dict.fromkeys([*registry.backends(), *set_aside]))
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
