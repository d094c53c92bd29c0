import dataclasses
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import OPS, backend, kernel

from attn_dispatch import cli
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._select import registry
from attn_dispatch.cli import _arguments, _picture
from attn_dispatch.plugin import BackendUnavailable, Target


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            cli.main(line.split())
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_info_gives_the_cause_and_fix_of_an_absent_backend(run):
    def probe():
        raise BackendUnavailable("no driver", "Get one.")

    with backend("acme", kernel(), probe=probe):
        code, text, _ = run("info")
        report = json.loads(run("info --json")[1])
    assert code == 0
    assert all(word in text for word in ("no driver", "Get one.", torch.__version__, *OPS))
    assert report["version"] == 1
    assert report["backends"][-1]["fix"] == "Get one."
    assert {r["backward"] for r in report["ops"] if r["device"].startswith("cpu")} == {"reference"}


DECODE = "split_k q=2x8x1x64"
VIDEO = "sliding_tile q=1x24x69120x128 canvas=18x48x80 tile=6x8x8 window=3x3x5 order=tile"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{VIDEO} --device h100", "forward sm90: chosen"),
        (f"{VIDEO} --device A100 --train", "backward triton: chosen"),
        (f"{VIDEO} --device b200 --train", "backward cudnn: chosen"),
        (f"{VIDEO} --device rtx5090", "forward cudnn: chosen"),
        (f"{VIDEO} --device mi300x", "forward triton: chosen"),
        (f"{VIDEO} --device 910b", "forward ascend (sparse): chosen"),
        ("floyd q=1x2x4x6x8 --device cpu", "reference: chosen"),
        ("block_sparse block_mask=2x4x8 --device cpu", "reference: chosen"),
        (f"{VIDEO} --device cpu", "forward reference: chosen"),
        ("floyd q=1x6x200x200x64 --device h100 --dtype fp64", "not torch.float64"),
        ("floyd q=1x1x256x256x64 softcap=30 --device 910b", "does not support `softcap`"),
        ("floyd q=1x1x256x256x64 --device 910b --train --deterministic", "is not deterministic"),
        (
            "split_k q=2x8x1x128 k=99x2x16x128 page_table=2x40 kv_lens=[5,600] causal=false",
            "page_table",
        ),
        ("block_sparse q=1x2x4096x128 block_size=32 --device h100", "forward reference: chosen"),
        ("floyd q=2x1x9x9x64 lengths=[9,4] bias=9x1x9 --device cpu --train", "lengths"),
        (f"{DECODE} k=2x2x99x64:fp8 k_scale=0.5 v_scale=[1,2] --device 910b", "`fp8_cache`"),
        (f"{DECODE} k=2x2x99x64:fp8 k_scale=0.5 --device cpu --train", "backward reference"),
        (f"{DECODE} k=2x2x99x64 v=2x2x99x32 bias=8x1x99:fp32 --device cpu", "value_head_size"),
        (f"{DECODE} k=2x2x99x64 window=7 sinks=8 --device 910b", "forward ascend: chosen"),
    ],
)
def test_explain(run, line, expected):
    code, text, _ = run(f"explain {line}")
    assert code == 0
    assert expected in text


def test_explain_fails_when_nothing_can_serve(run):
    assert run("explain floyd --backend sm90")[0] == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "No such command"),
        ("info --jsn", "No such option"),
        ("explain", "Missing argument"),
        ("explain floid", "Did you mean 'floyd'"),
        (f"explain {DECODE} k=2x2x9x64:int4", "`k` has the dtype 'int4'"),
        (f"explain {DECODE} k=2x2x9x64 kv_lens=[1,2]:fp16", "`kv_lens` has the dtype 'fp16'"),
        (f"explain {DECODE} k=2x2x9x64:fp8 k_scale=[1,None]", "`k_scale` is None"),
        ("explain floyd q", "expected NAME=VALUE"),
        ("explain floyd q=big", "a shape such as"),
        ("explain split_k q=[]", "`q` has shape []"),
        ("explain split_k scale={[]}", "`scale` is"),
        ("explain floyd q=2x3", "`q` has shape [2, 3]"),
        ("explain floyd backend=triton", "unknown option `backend`"),
        ("explain floyd mask=@none.pt", "cannot be read"),
        ("explain floyd --dtype int8", "`--dtype` is 'int8'"),
        ("explain floyd --device v100", "`--device` is 'v100'"),
        ("explain sliding_tile canvas=4x4", "`canvas` is (4, 4)"),
        (f"explain floyd q=1x1x{10**30}x4x8", "axes of at most"),
        ("explain floyd q=1x1x2000000000x2000000000x64", "elements"),
        ("explain sliding_tile canvas=9999999x9999999x9999999", "axes of at most"),
        (
            "explain sliding_tile canvas=2x2x2 text_len=-99",
            "-99",
        ),
        ("explain sliding_tile q=1x2000000000x8x8 canvas=2x2x2", "heads"),
        (f"explain block_sparse block_mask=1x2x2 block_size={2**63}", "at most 2147483647"),
        ("explain split_k q=1x1x1x8 page_table=99999x99999", "elements"),
        pytest.param(f"explain split_k q=1x{'9' * 5000}", "a shape such as", id="5000 digits"),
        pytest.param(f"explain split_k scale={10**400}", "error", id="beyond floats"),
        ("show split_k q=1x1x1x8 k=1x1x2000000000x8 -o picture.png", "can be drawn"),
        ("show floyd q=2000000000x1x4x4x8 -o picture.png", "a smaller batch"),
        (f"check --random {10**30}", "--random"),
        ("check --backend trition", "Did you mean 'triton'"),
        ("check --device tpu", "`device` is 'tpu'"),
        ("check --workers 0", "--workers"),
        ("check --json no/such/folder.json", "can be written"),
        ("show floyd -o picture.txt", "ending in png"),
        ("show floyd -o picture.png --head 2", "--head is 2; expected less than 2"),
        ("show split_k q=1x1x1x8 k=1x1x0x8 -o picture.png", "no keys"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    code, _, error = run(line)
    assert code == 2
    assert message in error
    assert error.count("\n") == 1


def test_check_tells_the_five_statuses_apart(run, tmp_path):
    def spoil(problem, args, result):
        result.out.zero_()

    with (
        backend("good", kernel("split_k", dtypes=[torch.float32])),
        backend("slow", kernel("split_k", targets=[Target("cpu", emulated=True)])),
        backend("far", kernel("split_k", targets=[Target("tpu")])),
        backend("bad", kernel("split_k", run=spoil)),
    ):
        line = "check --op split_k --device cpu --quick --backend"
        assert run(f"{line} good,slow")[0] == 0
        code, _, error = run(f"{line} good,far")
        assert (code, "far ran nothing" in error) == (1, True)
        code, text, error = run(f"{line} good,slow,far,bad --json r.json --markdown r.md")
    assert (code, "cells failed" in error, "failed: split_k-plain-bad" in text) == (1, True, True)
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["version"] == 1
    assert {
        (c["backend"], c["status"]) for c in report["cells"] if c["direction"] == "forward"
    } == {
        ("good", "passed"),
        ("good", "declined"),
        ("slow", "interpreted"),
        ("far", "no-hardware"),
        ("bad", "failed"),
    }
    assert "declined: good (split_k): takes torch.float32" in (tmp_path / "r.md").read_text()


@pytest.mark.parametrize("op", OPS)
def test_show_writes_a_picture(run, tmp_path, op):
    assert run(f"show {op} -o picture.png")[0] == 0
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


CHECK = "check --op split_k --device cpu --quick --backend reference"


@pytest.mark.parametrize(
    "line", ["show floyd -o old.png", f"{CHECK} --json old.png", f"{CHECK} --markdown old.png"]
)
def test_a_write_that_fails_leaves_the_old_file(run, tmp_path, monkeypatch, line):
    def fill_the_disk(path, *args, **options):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    (tmp_path / "old.png").write_bytes(b"old")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    monkeypatch.setattr(_picture.Figure, "savefig", lambda _, path, dpi: fill_the_disk(path))
    assert run(line)[0] == 2
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old.png": b"old"}


@pytest.mark.skipif(os.name != "posix", reason="links, modes and named pipes")
def test_writing_keeps_links_modes_and_pipes(run, tmp_path):
    real, link, pipe = (tmp_path / name for name in ("real", "link", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run(f"{CHECK} --json link --markdown pipe")[0] == 0
        assert "split_k" in reader.read()
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert json.loads(real.read_text())["cells"]


def panels(op, line):
    spec = registry.op_spec(op)
    args = kernel_args(op, _arguments.build(spec, line.split(), torch.float32))
    figure = _picture.draw(op, args, lambda rows: spec.visible(args, rows)[0, 0], None)
    return [torch.tensor(axes.images[0].get_array().tolist()) for axes in figure.axes]


@pytest.mark.parametrize("order", ["tile", "raster"])
@pytest.mark.parametrize("text", ["", "q=1x1x127x8", "q=1x1x127x8 text_first=true"])
def test_show_places_a_window_in_space_in_either_order(order, text):
    line = f"canvas=2x6x10 tile=1x2x2 window=1x1x3 order={order} {text}"
    _, frame = panels("sliding_tile", line)
    wanted = torch.zeros(6, 10)
    wanted[2:4, 2:8] = 1
    assert torch.equal(frame, wanted)


def test_show_draws_a_saved_block_mask(tmp_path):
    mask = torch.tensor([[[True, False], [True, True]]])
    torch.save(mask, tmp_path / "mask.pt")
    (matrix,) = panels("block_sparse", f"block_mask=@{tmp_path / 'mask.pt'} block_size=3")
    assert torch.equal(matrix, mask[0].repeat_interleave(3, 0).repeat_interleave(3, 1).float())


def test_show_without_matplotlib_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`plot` extra" in run("show floyd -o picture.png")[2]


def test_demo_runs_every_op(run):
    code, text, _ = run("demo")
    assert code == 0
    assert all(op in text for op in OPS)


def test_check_points_out_misspelt_ops_and_options(run):
    typo = kernel("split_k", options={"kv_len"})
    with backend("typos", typo, dataclasses.replace(typo, op="splitk")):
        code, _, error = run("check --backend typos --device cpu --quick")
    assert (code, "Did you mean 'kv_lens'" in error, "Did you mean 'split_k'" in error) == (
        1,
        True,
        True,
    )
