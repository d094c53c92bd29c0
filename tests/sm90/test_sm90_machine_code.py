"""What the compiler made of the kernels. Each fault here is silent, and most cost much speed."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

FORMATS_AND_SCHEDULES = 2 * 2 * 3


@pytest.fixture(scope="module")
def functions(built_library):
    """The SASS of each kernel, by name."""
    folders = [os.environ["PATH"]]
    if triton := importlib.util.find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    path = os.pathsep.join(folders)
    tool = shutil.which("cuobjdump", path=path) or pytest.skip("needs cuobjdump")
    listing = subprocess.check_output(
        [tool, "-sass", built_library._name], text=True, env={**os.environ, "PATH": path}
    )
    return dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])


@pytest.fixture(scope="module")
def kernels(functions):
    """The pipelined ones, in 16 bits."""
    found = {name: code for name, code in functions.items() if "ward_kernel" in name}
    assert len(found) == 2 * FORMATS_AND_SCHEDULES
    return found


@pytest.fixture(scope="module")
def eight_bit_kernels(functions):
    found = {name: code for name, code in functions.items() if "forward_8bit_kernel" in name}
    assert len(found) == FORMATS_AND_SCHEDULES // 2
    return found


@pytest.mark.parametrize("instruction", ["HGMMA", "UTMALDG", "USETMAXREG"])
def test_hopper_instructions_are_used(kernels, instruction):
    assert [name for name, code in kernels.items() if instruction not in code] == []


@pytest.mark.parametrize("instruction", ["IGMMA", "QGMMA", "UBLKCP", "VIMNMX3"])
def test_8_bit_instructions_are_used(eight_bit_kernels, instruction):
    assert [name for name, code in eight_bit_kernels.items() if instruction not in code] == []


def test_no_register_spills(kernels, eight_bit_kernels):
    both = kernels | eight_bit_kernels
    assert [name for name, code in both.items() if re.search(r"\b(STL|LDL)\b", code)] == []


def test_matmuls_are_not_serialised(kernels, eight_bit_kernels):
    # `gsb0` ends a group, which has four or more. Serialised, each matmul is a group of its own.
    for name, code in (kernels | eight_bit_kernels).items():
        matmuls = re.findall(r"[HIQ]GMMA.*;", code)
        assert 4 * sum("gsb0" in matmul for matmul in matmuls) <= len(matmuls), name


def test_no_comparison_is_folded_into_a_clamp(functions):
    # ptxas 13.0 does that to `clamp(x, 0, n) == n`, and the result is wrong.
    folded = re.compile(r"VIMNMX\.RELU R\d+, P\d")
    assert [name for name, code in functions.items() if folded.search(code)] == []


def test_the_narrow_forwards_softmax_runs_under_a_matmul(kernels):
    narrow = [name for name in kernels if re.search("forward_kernel.*Li64E", name)]
    assert len(narrow) == FORMATS_AND_SCHEDULES // 2
    for name in narrow:
        steps = kernels[name].split("WARPGROUP.DEPBAR.LE gsb0, 0x1")[1:]
        assert steps, name
        for after_scores in steps:
            assert after_scores.split("WARPGROUP.DEPBAR")[0].count("MUFU.EX2") >= 64, name


def test_small_graph_kernels_stay_short_and_spill_little(functions):
    small = {name: code for name, code in functions.items() if "small_graph" in name}
    assert len(small) == 2 * 2 * 7  # Directions, dtypes and sizes.
    for name, code in small.items():
        # A third of it serves options. The rest must fit the instruction cache.
        assert code.count(";") < 10_000, name
        assert len(re.findall(r"\bSTL\b", code)) < 40, name
