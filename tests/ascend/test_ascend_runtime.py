"""Finding torch_npu and its devices, and failing to."""

import dataclasses
import re
import sys
import types
import warnings

import npu_wheel
import pytest
import torch

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch._select import notices
from attn_dispatch.testing import pretend_device
from attn_dispatch_ascend import runtime

PAIRED = torch.__version__.split("+")[0]
FAILING = "raise ImportError('libhccl.so: cannot open shared object file')"


def status():
    return next(backend for backend in ad.backends() if backend.name == "ascend")


def npus():
    return [device for device in ad.devices() if device.type == "npu"]


def decode():
    q = torch.ones(1, 1, 1, 16, dtype=torch.float16)
    assert torch.equal(ad.call("split_k", q, q, q), q)


def plug_in_devices(torch_npu, soc, count=1):
    torch_npu.npu = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: count,
        get_device_name=lambda index: "Ascend910B3",
        get_soc_version=lambda: soc,
        get_device_properties=lambda index: types.SimpleNamespace(total_memory=64 << 30),
    )


@pytest.fixture
def install(fresh_probes, tmp_path, monkeypatch):
    """Puts a made-up torch-npu on the path. Returns a file that its import creates."""

    def install(version, source, driver):
        imported, node = tmp_path / "imported", tmp_path / "davinci_manager"
        (tmp_path / "torch_npu.py").write_text(f"open({str(imported)!r}, 'w').close()\n{source}\n")
        record = tmp_path / f"torch_npu-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: torch-npu\nVersion: {version}\n")
        if driver:
            node.touch()
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(runtime, "DRIVER_NODE", str(node))
        return imported

    return install


def assert_unavailable_and_harmless(reason):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ad.BackendWarning)
        found = status()
        assert not found.available and reason in found.reason and found.fix
        assert npus() == []
        decode()


def test_missing(fresh_probes):
    assert_unavailable_and_harmless("torch_npu is not installed")


def test_installed_without_an_npu_is_never_imported(install):
    imported = install(PAIRED, FAILING, driver=False)
    assert_unavailable_and_harmless("so torch_npu is not imported")
    assert not imported.exists()


def test_mismatched_is_never_imported(install):
    imported = install("2.9.0.post2", FAILING, driver=True)
    assert_unavailable_and_harmless(f"torch_npu 2.9.0.post2 does not pair with torch {PAIRED}")
    assert not imported.exists()


@pytest.mark.parametrize("error", ["ImportError", "RuntimeError", "OSError"])
def test_failing_import(install, error):
    install(PAIRED, FAILING.replace("ImportError", error), driver=True)
    assert_unavailable_and_harmless(f"torch_npu {PAIRED} fails to import: {error}: libhccl.so")


def test_imported_on_demand_where_there_is_a_driver(install, vendor_calls):
    source = (
        f"import types\n__version__ = {PAIRED!r}\nnpu = types.SimpleNamespace(is_available=bool)"
    )
    imported = install(PAIRED, source, driver=True)
    decode()
    assert not imported.exists()
    assert_unavailable_and_harmless("no suitable device: it needs huawei npu A2/A3")
    assert imported.exists()


def test_a_missing_op_is_named(torch_npu):
    assert_unavailable_and_harmless("lacks npu_fused_floyd_attention")


def test_a_failing_driver_is_named(torch_npu, vendor_calls):
    def fail():
        raise RuntimeError("error code is 507008")

    plug_in_devices(torch_npu, 223)
    torch_npu.npu.get_soc_version = fail
    assert_unavailable_and_harmless("torch_npu cannot open its devices: error code is 507008")


def test_an_npu_call_with_a_mismatched_torch_npu_warns_and_runs(torch_npu, monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())
    torch_npu.__version__ = "2.9.0"
    plug_in_devices(torch_npu, 223)
    [device] = npus()
    with pretend_device(device), pytest.warns(ad.BackendWarning, match="torch_npu 2.9.0 does not"):
        decode()


def test_devices_are_listed_as_explain_knows_them(torch_npu, vendor_calls):
    plug_in_devices(torch_npu, 223, count=2)
    assert npus() == [dataclasses.replace(KNOWN_DEVICES["910b"], index=index) for index in (0, 1)]
    assert status().available


def test_families_follow_the_vendors_soc_numbers(wheel):
    names = {
        "910": r"Ascend910(Premium|Pro)?[AB]",
        "310P": r"Ascend310P\d",
        "A2": r"Ascend910B\d.*",
        "310B": r"Ascend310B\d",
        "A3": r"Ascend910_93\d\d",
        "A5": r"Ascend950",
    }
    numbers = wheel.soc_numbers()
    for family, pattern in names.items():
        members = [number for name, number in numbers.items() if re.fullmatch(pattern, name)]
        assert {runtime.family(number) for number in members} == {family}
    assert runtime.family(999) == "SoC 999"


def test_the_device_functions_exist_in_the_wheel(wheel, torch_npu):
    plug_in_devices(torch_npu, 223)
    package = wheel.read("npu/__init__.py")
    assert "from ._backends import *" in package
    defined = re.findall(r"^def (\w+)", package + wheel.read("npu/_backends.py"), re.MULTILINE)
    assert set(vars(torch_npu.npu)) <= set(defined)
    assert "from .utils import" in package
    assert 'def get_cann_version(module="CANN")' in wheel.read("npu/utils.py")


def test_a_failed_download_says_why_and_leaves_no_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(npu_wheel.DownloadError, match="pip cannot download torch-npu<"):
        npu_wheel.fetch(tmp_path)
    assert not list(tmp_path.rglob("*.whl"))
