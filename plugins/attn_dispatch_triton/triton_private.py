"""Every name that Triton does not document, each with a way to do without it."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

DirectLaunch = Callable[[Sequence[Any]], None]


def parameter_names(kernel: Any) -> Sequence[str] | None:
    return getattr(kernel, "arg_names", None)


def any_alignment(kernel: Any) -> Sequence[str]:
    """The parameters whose alignment `kernel` is not compiled for."""
    return getattr(kernel, "do_not_specialize_on_alignment", ())


def direct_launch(
    kernel: Any, compiled: Any, grid: tuple[int, ...], fixed: Mapping[str, Any]
) -> DirectLaunch | None:
    """`compiled[grid]`, less the look-ups and profiler hooks that are a third of its time.

    It takes the leading arguments, with addresses for tensors. It holds a handle that is valid
    only while `compiled` lives. With None, launches have to go through `kernel[grid]`.
    """
    try:
        from triton.runtime import driver

        trailing = tuple(fixed[name] for name in kernel.arg_names if name in fixed)
        device = driver.active.get_current_device()
        current_stream = driver.active.get_current_stream
        run = compiled.run
        handles = (compiled.function, compiled.packed_metadata, None, None, None)
    except (ImportError, AttributeError):
        return None
    return lambda addresses: run(*grid, current_stream(device), *handles, *addresses, *trailing)


def source_key(function: Any) -> str:
    """A string that changes with the source of a device function, and of all that it calls."""
    key: str | None = getattr(function, "cache_key", None)
    return key or f"{function.__module__}.{function.__name__} {_package_digest()}"


@functools.cache
def _package_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def has_custom_builder() -> bool:
    """Whether the program gave Triton a function to call in place of a C compiler."""
    build = getattr(sys.modules.get("triton.knobs"), "build", None)
    return getattr(build, "impl", None) is not None
