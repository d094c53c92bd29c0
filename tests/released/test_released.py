"""Programs and files from every release keep working. `record.py` made each folder here."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from helpers import backend, kernel
from record import COMMANDS, EveryOp, command_line, example_inputs, public_api

import attn_dispatch as ad
from attn_dispatch import cli
from attn_dispatch.bench import results

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text())


def breaks(old, new):
    """How a call that fitted the parameters `old` might not mean the same with `new`."""
    for place, parameter in enumerate(old):
        name, kind, default = parameter
        same = next((p for p in new if p[0] == name), None)
        if same is None or same[1] != kind or default not in (None, same[2]):
            yield f"{name} is gone or changed"
        elif "POSITIONAL" in kind and new.index(same) != place:
            yield f"{name} has moved"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def test_every_public_name_and_parameter_is_still_there(release):
    old, new = read(release / "api.json")["names"], public_api()
    assert old.keys() - new.keys() == set()
    broken = {name: list(breaks(old[name], new[name])) for name in old if old[name]}
    assert {name: reasons for name, reasons in broken.items() if reasons} == {}


def test_every_command_and_flag_is_still_there(release):
    new = command_line()
    for command, flags in read(release / "cli.json")["names"].items():
        assert set(flags) <= set(new[command])


def run(model, inputs):
    torch.manual_seed(0)
    outputs = model(*inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    loss = sum(output.square().sum() for output in outputs)
    return *outputs, *(torch.autograd.grad(loss, leaves) if leaves else ())


@pytest.mark.parametrize("name", ["inference", "training"])
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_an_exported_program_loads_and_equals_eager(release, name, compiler):
    program = torch.export.load(release / f"{name}.pt2").module()
    if compiler:
        program = torch.compile(program, backend=compiler, fullgraph=True)
    inputs = example_inputs(train=name == "training")
    torch.testing.assert_close(run(program, inputs), run(EveryOp(), inputs))

    log = []
    spies = (kernel("split_k", d, log=log, rank=-1) for d in ("forward", "backward"))
    with backend("spy", *spies), ad.use_backend("spy,reference"):
        run(program, inputs)
    assert log == ["forward", "backward"][: 1 + (name == "training")]


def outline(value):
    """Every path to a value, with its type. Versions and variables are open-ended."""
    if isinstance(value, dict):
        fixed = {k: v for k, v in value.items() if k not in ("versions", "variables")}
        return {(key, *path) for key, part in fixed.items() for path in outline(part)} | {
            (key,) for key in value
        }
    if isinstance(value, list):
        return set().union(*map(outline, value))
    return {(type(value).__name__,)}


@pytest.mark.parametrize("name", COMMANDS)
def test_json_keeps_its_version_and_every_field(release, name, tmp_path, capsys):
    written = tmp_path / "new.json"
    with pytest.raises(SystemExit):
        cli.main(COMMANDS[name].format(written).split())
    new = read(written) if written.exists() else json.loads(capsys.readouterr().out)
    old = read(release / f"{name}.json")
    assert new["version"] == old["version"]
    assert outline(old) - outline(new) == set()


def test_stored_benchmark_results_load_whole(release):
    path = release / "bench.json"
    assert json.loads(results.load(path).to_json()) == read(path)


def test_the_package_and_its_metadata_have_one_version():
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    assert project["version"] == ad.__version__
