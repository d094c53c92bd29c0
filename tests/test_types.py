"""What a user's type checker makes of the calls."""

import inspect
import os
import runpy
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import attn_dispatch as ad
from attn_dispatch._runtime import functions

ROOT = Path(__file__).parents[1]
OPS = [name for name in ad.__all__ if inspect.getmodule(getattr(ad, name)) is functions]
ONE, TWO, THREE = "Tensor", "tuple[Tensor, Tensor]", "tuple[Tensor, Tensor, Tensor]"
CALLS = {
    "floyd": "t, t, t, t, t, mask=t",
    "block_sparse": "t, t, t, t, kv_block_sizes=[3]",
    "sliding_tile": "t, t, t, canvas=(1, 1, 1), tile=(1, 1, 1), window=[(1, 1, 1)], order='tile'",
    "sliding_chunk_2d": "t, t, t, grid=(2, 2), window=1",
    "split_k": "t, t, t, backend=['triton', 'reference']",
}


def test_mypy_knows_each_result_and_refuses_wrong_arguments(tmp_path):
    assert sorted(CALLS) == OPS
    calls = {f"ad.{op}({arguments}" for op, arguments in CALLS.items()} | {"ad.call('op', t"}
    lines = [
        "from typing import assert_type",
        "from torch import Tensor",
        "import attn_dispatch as ad",
        "t: Tensor",
        "flag: bool",
        *(f"assert_type({call}), {ONE})" for call in calls),
        *(f"assert_type({call}, return_lse=False), {ONE})" for call in calls),
        *(f"assert_type({call}, return_lse=True), {TWO})" for call in calls),
        f"assert_type(ad.floyd(t, t, t, t, t, return_stats=True), {THREE})",
        f"assert_type(ad.call('floyd', t, return_stats=True), {THREE})",
        f"assert_type(ad.split_k(t, t, t, return_lse=flag), {ONE} | {TWO})",
        "ad.split_k(t, t, t, kv_len=t)  # type: ignore[call-overload]",
        "ad.split_k(t, t, t, causal='no')  # type: ignore[call-overload]",
        "ad.sliding_chunk_2d(t, t, t, window=1)  # type: ignore[call-overload]",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    # Reading the real torch would take mypy a minute.
    (tmp_path / "torch.pyi").write_text("class Tensor: ...")
    flags = "--no-site-packages --follow-imports=silent --warn-unused-ignores --no-incremental"
    command = [sys.executable, "-m", "mypy", *flags.split(), "user.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("op", OPS)
def test_the_stub_has_the_arguments_of_the_function(op):
    stub = runpy.run_path(f"{functions.__file__}i", run_name="stub")
    stand_in = type(op, (), {"__module__": "stub", "__qualname__": op})
    real = inspect.signature(getattr(ad, op)).parameters
    overloads = typing.get_overloads(stand_in)
    assert overloads
    for overload in overloads:
        *named, options = inspect.signature(overload).parameters.values()
        (table,) = typing.get_args(options.annotation)
        types = {p.name: p.annotation for p in named} | typing.get_type_hints(table, stub)
        flags = {p.name: bool for p in named if p.kind is p.KEYWORD_ONLY}
        assert types | flags == {name: p.annotation for name, p in real.items()}
        positional = [p.name for p in named if p.name not in flags]
        assert positional == [n for n, p in real.items() if p.kind is not p.KEYWORD_ONLY]
        required = {*positional, *table.__required_keys__}
        assert required == {name for name, p in real.items() if p.default is p.empty}
