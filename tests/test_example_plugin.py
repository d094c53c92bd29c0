import json
import os
import shutil
from pathlib import Path

from helpers import python

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"


def test_the_installed_example_is_discovered_chosen_and_certified(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    flags = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    installed = python("-m", "pip", "install", *flags, source)
    assert installed.returncode == 0, installed.stderr
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    explained = python(
        "-m", "attn_dispatch", "explain", "split_k", "--train", "--device=cpu", **outside
    )
    assert "forward sdpa: chosen" in explained.stdout
    assert "backward reference: chosen" in explained.stdout

    words = ("check", "--backend=sdpa", "--device=cpu", "--workers=2", "--json=report.json")
    checked = python("-m", "attn_dispatch", *words, **outside)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    cells = json.loads((tmp_path / "report.json").read_text())["cells"]
    statuses = {(cell["case"], cell["direction"]): cell["status"] for cell in cells}
    assert statuses["left_padding", "forward"] == "passed"
    assert statuses["paged", "forward"] == statuses["plain", "backward"] == "declined"

    shipped = ("--pyargs", "attn_dispatch.testing", "-k", "plain-sdpa-cpu and forward")
    assert "4 passed" in python("-m", "pytest", *shipped, **outside).stdout
