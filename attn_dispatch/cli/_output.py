"""Tables, progress bars and output files, the same for every command."""

import importlib.util
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from attn_dispatch._contract.errors import InvalidInputError

_PICTURE_FORMATS = ("png", "svg", "pdf")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 160  # A log has no width to fit.
    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    with console.capture() as capture:
        console.print(Text(title, style="bold"), table, "", sep="\n")
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def progress_bar() -> Progress:
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def check_writable(option: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidInputError(f"{option} {path}: expected a file in a folder that can be written")


def check_picture(option: str, path: Path) -> None:
    check_writable(option, path)
    if path.suffix[1:].lower() not in _PICTURE_FORMATS:
        endings = ", ".join(_PICTURE_FORMATS)
        raise InvalidInputError(f"{option} {path}: expected a name ending in {endings}")
    if importlib.util.find_spec("matplotlib") is None:
        raise InvalidInputError("pictures need the `plot` extra: pip install matplotlib")
