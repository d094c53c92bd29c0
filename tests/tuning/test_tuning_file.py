"""The tuning file, its variable and its command."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import python

import attn_dispatch as ad
from attn_dispatch import cli
from attn_dispatch._select import registry, table_file
from attn_dispatch._select.table import Table


@pytest.fixture
def path(tmp_path, rivals, qkv):
    """A file with one entry, which is not loaded."""
    with ad.tune(tmp_path / "times.json"):
        ad.split_k(*qkv())
    ad.load_tuning(None)
    return tmp_path / "times.json"


def entries(path):
    return json.loads(path.read_text())["entries"]


def test_a_file_is_loaded_and_merged_into(path, rivals, qkv):
    assert rivals.ran(ad.split_k, *qkv()) == ["old forward"]
    ad.load_tuning(str(path))
    assert rivals.ran(ad.split_k, *qkv()) == ["new forward"]
    ad.load_tuning(None)
    with pytest.raises(ZeroDivisionError), ad.tune(path):
        assert rivals.ran(ad.split_k, *qkv()) == ["new forward"]
        ad.split_k(*qkv(keys=99))
        assert len(entries(path)) == 2
        raise ZeroDivisionError
    assert rivals.ran(ad.split_k, *qkv(keys=999)) == ["old forward"]
    assert json.loads(path.read_text())["version"] == 1


def test_a_file_gets_the_entries_of_its_own_block_wherever_they_were_timed(path, qkv):
    outer, inner = path.with_name("outer.json"), path.with_name("inner.json")
    ad.load_tuning(path)
    with ad.tune(outer):
        ad.split_k(*qkv())
        with ad.tune(inner):
            ad.split_k(*qkv(keys=99))
        ad.split_k(*qkv(keys=50))
    assert [len(entries(p)) for p in (path, outer, inner)] == [1, 3, 1]


def test_an_entry_that_was_only_read_is_not_written_over_a_later_one(path, qkv):
    later = table_file.read(path)[0]._replace(host_time=False)
    with ad.tune(path):
        table_file.merge(path, [later])
        ad.split_k(*qkv())
    assert table_file.read(path) == [later]


STALE = {
    "it was timed on A100": lambda entry: entry.update(device="A100"),
    "it was timed with torch 1.0": lambda e: e["kernels"][0]["software"].update(torch="1.0"),
    "it was timed with plugin x 1": lambda e: e["kernels"][0]["software"].update(plugin="x 1"),
    "it has no time for the forward on reference": lambda entry: entry["kernels"].pop(),
    "the forward on past is gone": lambda e: e["kernels"].append(
        e["kernels"][0] | {"kernel": "past"}
    ),
}


@pytest.mark.parametrize("cause", STALE)
def test_an_entry_that_no_longer_fits_is_passed_over_and_kept(path, rivals, qkv, cause):
    document = json.loads(path.read_text())
    STALE[cause](document["entries"][0])
    path.write_text(json.dumps(document))
    ad.load_tuning(path)
    choice = ad.explain("split_k", *qkv())
    assert choice.backend == "old" and f"passed over: {cause}" in str(choice)
    with ad.tune(path):
        assert rivals.ran(ad.split_k, *qkv())[-1] == "new forward"
    assert len(entries(path)) == 2


def test_an_entry_names_the_packages_that_a_kernel_requires(field, qkv, tmp_path):
    field.add("needy", 1.0, requires={"pytest": ">=1"})
    with ad.tune(tmp_path / "t.json"):
        ad.split_k(*qkv())
    needy, reference = (k["software"] for k in entries(tmp_path / "t.json")[0]["kernels"])
    assert needy["pytest"] == pytest.__version__ and "pytest" not in reference
    assert reference == {"plugin": f"attn-dispatch {ad.__version__}", "torch": torch.__version__}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:200], "damaged"),
        (lambda text: "[" * 10**5, "damaged"),
        (lambda text: "[]", "has no 'version'"),
        (lambda text: '{"version": 1, "rows": []}', "no tuning file"),
        (lambda text: text.replace('"version": 1', '"version": true'), "'version' is True"),
        (lambda text: text.replace('"ms": 10.0', '"ms": NaN'), "'ms' is nan"),
        (lambda text: text.replace('"ms": 10.0', '"ms": -1'), "'ms' is -1"),
        (lambda text: text.replace('"timed"', '"fast"'), "'status' is 'fast'"),
        (lambda text: '{"version": 2, "other": 0}', "version 2, newer"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_and_left(path, rivals, qkv, edit, message):
    ad.load_tuning(path)
    path.write_text(text := edit(path.read_text()))
    with pytest.raises(ad.InvalidInputError, match=message):
        ad.load_tuning(path)
    with pytest.raises(ad.InvalidInputError, match=message), ad.tune(path):
        pytest.fail("the block began")
    assert path.read_text() == text
    assert rivals.ran(ad.split_k, *qkv()) == ["new forward"]


def test_a_file_that_is_damaged_during_the_block_is_reported_at_its_end(path, rivals, qkv):
    with pytest.raises(ad.InvalidInputError, match="damaged"), ad.tune(path):
        path.write_text("mine")
        ad.split_k(*qkv(keys=99))
    assert path.read_text() == "mine"
    assert rivals.ran(ad.split_k, *qkv(keys=99)) == ["new forward"]


def test_bad_arguments_are_named(tmp_path):
    for bad, message in [(3, "`path`"), ("", "`path`"), (tmp_path, "not a regular file")]:
        with pytest.raises(ad.InvalidInputError, match=message):
            ad.load_tuning(bad)
        with pytest.raises(ad.InvalidInputError, match=message), ad.tune(bad):
            pass
    with pytest.raises(ad.InvalidInputError, match="does not exist"):
        ad.load_tuning(tmp_path / "t.json")
    with pytest.raises(ad.InvalidInputError, match="folder"), ad.tune(tmp_path / "no" / "t.json"):
        pass
    assert os.listdir(tmp_path) == []


def test_writers_at_the_same_time_lose_nothing(path):
    (entry,) = table_file.read(path)

    def write(number):
        table_file.merge(path, [entry._replace(subject=entry.subject._replace(problem=number))])
        return len(table_file.read(path))

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(write, map(str, range(12)))) > 1
    assert len(entries(path)) == 13


def test_of_two_writers_the_one_with_much_heavier_data_wins(path):
    (entry,) = table_file.read(path)
    heavy, alike = (entry._replace(flops=n * entry.flops) for n in (3, 2))
    assert [table_file.merge(path, [e]) for e in (heavy, entry, alike)] == [
        [heavy],
        [heavy],
        [alike],
    ]


def test_a_bad_variable_fails_each_call_until_it_is_overridden(path, rivals, qkv, monkeypatch):
    registry.update(table=Table(table_file.from_environment))
    monkeypatch.setenv("ATTN_DISPATCH_TUNING", str(path.with_name("missing.json")))
    for _ in range(2):
        with pytest.raises(ad.InvalidInputError, match=r"ATTN_DISPATCH_TUNING: .*missing\.json"):
            ad.split_k(*qkv())
    ad.load_tuning(None)
    assert rivals.ran(ad.split_k, *qkv()) == ["old forward"]


def command(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main(["tune", *map(str, words)])
    return stop.value.code or 0


def test_another_process_finds_the_commands_entry_through_the_variable(tmp_path):
    words = ["split_k", "q=1x2x1x16", "k=1x2x30x16", "--device", "cpu"]
    assert command(*words, "-o", tmp_path / "t.json") == 0
    environment = os.environ | {"ATTN_DISPATCH_TUNING": str(tmp_path / "t.json")}
    done = python("-m", "attn_dispatch", "explain", *words, env=environment)
    assert "forward reference: chosen; " in done.stdout and "; timed on CPU" in done.stdout


def test_the_command_prints_a_table_and_writes_nothing_unasked(
    rivals, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert command("split_k", "q=1x2x1x16", "--train", "--device", "cpu") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["forward", "new", "10", "0", "10", "0", "chosen"] in rows
    assert ["backward", "new", "60", "0", "60", "0"] in rows
    assert os.listdir(tmp_path) == []


def test_the_command_says_when_its_times_are_the_files(tmp_path, field, capsys):
    words = ["block_sparse", "block_mask=2x4x8", "block_size=4", "--device", "cpu"]
    for density, reused in ((1, False), (0.1, True)):
        assert command(*words, "--density", density, "-o", tmp_path / "t.json") == 0
        assert ("not timed again" in capsys.readouterr().err) == reused


def test_the_command_fills_shapes_with_data(field):
    seen = []
    for op in ("block_sparse", "split_k"):
        field.add(op, 1.0, op=op, after=lambda problem, args, result: seen.append(args))
    words = "block_sparse block_mask=2x4x8 block_size=4 kv_block_sizes=1x8 --density 0.5"
    assert command(*words.split(), "--device", "cpu") == 0
    assert seen[-1].block_mask.sum(-1).unique().tolist() == [4] and seen[-1].k.std() > 0.5
    assert seen[-1].kv_block_sizes.unique().tolist() == [4]
    words = "split_k q=2x2x1x16 k=6x2x4x16:fp8 page_table=2x3 kv_lens=[5,12] k_scale=0.5"
    assert command(*words.split(), "--device", "cpu") == 0
    assert sorted(seen[-1].page_table.flatten().tolist()) == list(range(6))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("floyd --density 0", "--density"),
        ("floyd --device h100", "--device"),
        ("floyd q=2x3", "`q`"),
        ("split_k q=1x2x1x16 kv_lens=[7]", "kv_lens"),
    ],
)
def test_the_command_names_a_mistake(words, message, capsys):
    assert command(*words.split()) == 2
    assert message in capsys.readouterr().err
