"""`attn-dispatch info`."""

import dataclasses
import importlib.metadata
import json
import os
import platform
from typing import Annotated, Any

import torch
import typer

import attn_dispatch
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._select import registry
from attn_dispatch.cli._output import print_table
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases import cases_of

FORMAT_VERSION = 1
_VARIABLES = (
    "ATTN_DISPATCH_BACKEND",
    "ATTN_DISPATCH_CHECK",
    "ATTN_DISPATCH_PUBLIC_ONLY",
    "ATTN_DISPATCH_TUNING",
    "TRITON_INTERPRET",
)


def versions(*packages: str, **others: str | None) -> dict[str, str]:
    """Ours, Python's and torch's, then those of `others` and `packages` that exist."""
    found = {
        "attn-dispatch": attn_dispatch.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **others,
    }
    for package in packages:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return {name: version for name, version in found.items() if version}


def environment() -> dict[str, Any]:
    """The versions, settings and devices that a result depends on."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions("triton", "torch-npu", cuda=torch.version.cuda, hip=torch.version.hip),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "devices": [dataclasses.asdict(device) for device in attn_dispatch.devices()],
    }


def _route(spec: OpSpec[Any], device: attn_dispatch.Device) -> dict[str, str]:
    """The backends for the op's first sample case, in the dtype usual on the device."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    route = {"op": spec.name, "device": str(device), "dtype": str(dtype).removeprefix("torch.")}
    try:
        call = dict(next(iter(cases_of(spec))).build(Maker(dtype, "cpu")))
        forward = attn_dispatch.explain(spec.name, **call, device=device).backend
        call[spec.tensors[0].name].requires_grad_()
        backward = attn_dispatch.explain(spec.name, **call, device=device).backward_backend
    except Exception as error:  # A bug report needs the rest of the page most when this fails.
        return route | {"forward": f"error: {error}", "backward": ""}
    return route | {"forward": forward or "none", "backward": backward or "none"}


def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show devices, plugins and versions, and what each op runs on. Paste it in bug reports."""
    facts, devices, backends = environment(), attn_dispatch.devices(), attn_dispatch.backends()
    routes = [_route(spec, device) for device in devices for spec in registry.ops().values()]
    if as_json:
        statuses = [dataclasses.asdict(backend) for backend in backends]
        report = {"version": FORMAT_VERSION, **facts, "backends": statuses, "ops": routes}
        typer.echo(json.dumps(report, indent=2))
        return
    settings = [f"{name}={value}" for name, value in facts["variables"].items()]
    listed = [f"{name} {version}" for name, version in facts["versions"].items()]
    typer.echo(", ".join([*listed, facts["system"], *settings]) + "\n")
    print_table(
        "Devices",
        ("device", "vendor", "memory, GiB", "shared memory, KiB", "multiprocessors"),
        (
            (
                str(d),
                d.vendor,
                *(str(n or "") for n in (d.memory >> 30, d.shared_memory >> 10, d.multiprocessors)),
            )
            for d in devices
        ),
    )
    print_table(
        "Backends",
        ("backend", "from", "state", "fix"),
        ((b.name, b.origin, b.reason or "available", b.fix) for b in backends),
    )
    print_table("Ops", list(routes[0]), (list(route.values()) for route in routes))
