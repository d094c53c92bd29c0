"""The hooks that a plugin may implement. Each runs once, at registration."""

from collections.abc import Sequence
from typing import Any

import pluggy

from attn_dispatch._contract.device import DeviceProbe
from attn_dispatch._contract.kernel import Backend
from attn_dispatch._contract.spec import OpSpec

PROJECT = "attn_dispatch"

hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a plugin's `attn_dispatch_backends`, `attn_dispatch_devices` or `attn_dispatch_ops`."""
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def attn_dispatch_backends() -> Sequence[Backend]:  # type: ignore[empty-body]
    """Contribute backends, each with its kernels."""


@_hookspec
def attn_dispatch_devices() -> Sequence[DeviceProbe]:  # type: ignore[empty-body]
    """Contribute probes for new device types."""


@_hookspec
def attn_dispatch_ops() -> Sequence[OpSpec[Any]]:  # type: ignore[empty-body]
    """Contribute new ops."""
