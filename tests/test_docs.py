"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import cli
from attn_dispatch.testing import cells, plugged_in, run_cells

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def run_page(page, monkeypatch):
    """Run its `python` blocks in order, as one module. Fragments are marked `py`."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), vars(module))
    return module


@each([page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run(page, monkeypatch):
    run_page(page, monkeypatch)


@each(PAGES)
def test_links_and_anchors_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def test_the_plugin_in_the_contributing_guide_passes(monkeypatch):
    guide = ROOT / "CONTRIBUTING.md"
    project = tomllib.loads(blocks(guide, "toml")[0])["project"]
    (name,) = project["entry-points"]["attn_dispatch"]
    with plugged_in(run_page(guide, monkeypatch), name):
        statuses = {outcome.status for outcome in run_cells(cells(backend=name))}
        q = torch.zeros(1, 1, 1, 8)
        assert ad.explain("split_k", q, q, q).backend == name
        assert ad.explain("cosine", q, q, q).problem.args.scale == 10
    assert statuses == {"passed", "declined"}


def test_the_commands_on_the_selection_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.rand(4, 8, 8) < 0.3, "mask.pt")
    for line in blocks(ROOT / "docs" / "selection.md", "sh")[0].splitlines():
        with pytest.raises(SystemExit) as stop:
            cli.main(shlex.split(line)[1:])
        assert not stop.value.code, line
