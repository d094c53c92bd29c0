"""Finding the library, refusing a wrong one, and the C interface."""

import ctypes

import pytest
import torch

from attn_dispatch.plugin import BackendUnavailable
from attn_dispatch_sm90 import abi, library

WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def refusal(*folders):
    with pytest.raises(BackendUnavailable) as caught:
        library.load(folders)
    assert "ATTN_DISPATCH_SM90=on" in caught.value.fix
    return caught.value.reason


def test_a_missing_library_is_explained_by_the_builds_note(tmp_path):
    assert refusal(tmp_path) == "its CUDA library was not built"
    (tmp_path / "not_built.txt").write_text("no nvcc was found\n")
    assert refusal(tmp_path).endswith("not built: no nvcc was found")


def test_a_damaged_library_is_refused(tmp_path):
    (tmp_path / library.FILE_NAME).write_text("not a library")
    assert "does not load" in refusal(tmp_path)


@pytest.mark.parametrize("version", [abi.VERSION - 1, abi.VERSION + 1])
def test_another_version_is_refused_in_any_folder(compile_for_host, tmp_path, version):
    source = f'extern "C" int attn_sm90_abi_version() {{ return {version}; }}'
    compile_for_host(source, tmp_path / library.FILE_NAME)
    reason = refusal(tmp_path / "sources", tmp_path)
    assert f"interface version {version}, and its Python side {abi.VERSION}" in reason


def test_python_mirrors_the_header(compile_for_host, tmp_path):
    facts = [f"ATTN_SM90_ABI_VERSION == {abi.VERSION}"]
    for name, value in vars(abi).items():
        if isinstance(value, int) and name != "VERSION":
            facts.append(f"ATTN_{name} == {value}")
        elif name.startswith("Attn"):
            facts.append(f"sizeof({name}) == {ctypes.sizeof(value)}")
            for field, kind in value._fields_:
                facts.append(f"offsetof({name}, {field}) == {getattr(value, field).offset}")
                facts.append(f"sizeof({name}::{field}) == {ctypes.sizeof(kind)}")
    source = '#include <stddef.h>\n#include "api.h"\n'
    source += "".join(f"static_assert({fact});\n" for fact in facts)
    assert compile_for_host(source, tmp_path / "layout.so").exists()


@WITHOUT_GPU
def test_a_cuda_error_comes_back_as_a_message(built_library):
    assert b"selecting the device failed" in built_library.attn_sm90_run(abi.AttnCall())
