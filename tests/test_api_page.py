"""docs/api.md has every public name, as the source has it today."""

import importlib
import inspect
import re
import runpy
import types
from pathlib import Path

ROOT = Path(__file__).parents[1]
script = types.SimpleNamespace(**runpy.run_path(ROOT / "docs" / "make_api.py"))


def test_the_page_is_current():
    current = script.PAGE.read_text("utf-8") == script.render()
    assert current, "docs/api.md is out of date. Run: python docs/make_api.py"


def test_the_page_has_every_exported_name():
    expected = set()
    for path in ROOT.glob("attn_dispatch/**/*.py"):
        if re.search(r"^__all__\b", path.read_text("utf-8"), re.MULTILINE):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            module, prefix = importlib.import_module(name), name.partition(".")[2] or "ad"
            names = (n for n in module.__all__ if not inspect.ismodule(getattr(module, n)))
            expected |= {f"{prefix}.{n}" for n in names}
    listed = set(re.findall(r"^### (.*)", script.PAGE.read_text("utf-8"), re.MULTILINE))
    assert listed == expected, "List each public module in docs/make_api.py, and run it."


def test_every_exported_name_has_a_docstring():
    names = [member for module in script.GUIDES for member in script.exports(module)]
    # An op's function documents its Args.
    assert [m.name for m in names if not m.doc and not m.name.endswith("Args")] == []
