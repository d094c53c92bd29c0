"""Records what a release promises: `python tests/released/record.py`, with that release installed.

Use the oldest supported torch, since its exported programs load in the later ones.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import torch
import typer

import attn_dispatch as ad
from attn_dispatch import cli, compat

COMMANDS = {
    "info": "info --json",
    "check": "check --backend reference --op split_k --quick --device cpu --json {}",
    "bench": "bench split_k --device cpu --backend reference --seconds 0.01 -o {}",
}


def _parameters(function):
    def default(value):
        plain = isinstance(value, bool | int | float | str | tuple | frozenset | None)
        return repr(value) if plain else "..."

    return [
        [p.name, p.kind.name, None if p.default is p.empty else default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _describe(name, value, found):
    found[name] = None
    if inspect.ismodule(value):
        for member in value.__all__:
            _describe(f"{name}.{member}", getattr(value, member), found)
    elif inspect.isclass(value):
        if dataclasses.is_dataclass(value) or not issubclass(value, BaseException):
            found[name] = _parameters(value)
        for member, attribute in vars(value).items():
            if not member.startswith("_"):
                method = inspect.isfunction(attribute)
                found[f"{name}.{member}"] = _parameters(attribute) if method else None
    elif inspect.isfunction(value):
        found[name] = _parameters(value)


def public_api():
    """Each public name, with its parameters if it is a function, a method or a class."""
    modules = ["", ".plugin", ".testing", ".distributed", ".patterns"]
    modules += [f".compat.{m.name}" for m in pkgutil.iter_modules(compat.__path__)]
    found = {}
    for module in (f"attn_dispatch{suffix}" for suffix in modules if "._" not in suffix):
        _describe(module, importlib.import_module(module), found)
    return found


def command_line():
    commands = typer.main.get_command(cli._app()).commands
    return {name: [flag for p in c.params for flag in p.opts] for name, c in commands.items()}


class EveryOp(torch.nn.Module):
    """Between them these calls hold every kind of argument that an exported program stores."""

    def forward(self, pairs, q, bias, block_mask, lengths):
        video = {"canvas": (2, 2, 2), "tile": (1, 1, 2), "order": "raster", "text_len": 3}
        return (
            *ad.floyd(*pairs, bias=bias, softcap=2.5, return_stats=True),
            ad.floyd(*pairs, dropout_p=0.25),
            ad.block_sparse(q, q, q, block_mask, kv_block_sizes=[4, 2, 3], block_size=4),
            ad.sliding_tile(q, q, q, window=[(1, 1, 1), (2, 1, 1)], backend=["reference"], **video),
            ad.sliding_chunk_2d(q, q, q, grid=(2, 5), window=1, num_global=2, mode="exact"),
            *ad.split_k(q, q, q, kv_lens=lengths, causal=False, scale=0.5, return_lse=True),
        )


def example_inputs(train):
    shapes = (5, 1, 2, 3, 3, 4), (1, 2, 12, 4), (3, 1, 3)
    floats = [torch.randn(shape, requires_grad=train) for shape in shapes]
    return *floats, torch.rand(2, 3, 3) < 0.7, torch.tensor([9])


def main():
    folder = Path(__file__).parent / ad.__version__
    folder.mkdir(exist_ok=True)
    for name, facts in (("api", public_api()), ("cli", command_line())):
        lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in facts.items())
        (folder / f"{name}.json").write_text(f'{{"version": 1, "names": {{\n{lines}\n}}}}\n')
    for name, train in (("inference", False), ("training", True)):
        program = torch.export.export(EveryOp(), example_inputs(train))
        for node in program.graph.nodes:  # These name the machine's files.
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
    for name, line in COMMANDS.items():
        command = [sys.executable, "-m", "attn_dispatch", *line.format(f"{name}.json").split()]
        printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True).stdout
        if "{}" not in line:
            (folder / f"{name}.json").write_text(printed)


if __name__ == "__main__":
    main()
