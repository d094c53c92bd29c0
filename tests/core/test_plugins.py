import os
import sys
import types
import warnings
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from helpers import backend, kernel, plugin_of, python, sample

import attn_dispatch as ad
from attn_dispatch._select import registry
from attn_dispatch.plugin import (
    Backend,
    Device,
    DeviceProbe,
    Kernel,
    OpSpec,
    Target,
    TensorArg,
    hookimpl,
)
from attn_dispatch.testing import Case, cells, plugged_in, run_cells


def status(name):
    return [record for record in ad.backends() if record.name == name][-1]


def named(name, api_version=1):
    return [Backend(name=name, api_version=api_version, kernels=[kernel()])]


def install(folder, monkeypatch, code):
    """A plugin with an entry point, which the next call discovers."""
    (folder / "a_stranger.py").write_text(code)
    info = folder / "a_stranger-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: a-stranger\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[attn_dispatch]\nstranger = a_stranger\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(registry, "_catalog", None)
    monkeypatch.setattr(registry, "_discovered", False)


def test_import_and_a_cpu_call_load_no_accelerator_software_and_warn_of_nothing():
    code = """
import sys, torch, warnings
warnings.simplefilter("error")
import attn_dispatch as ad
q = torch.ones(1, 1, 2, 4, requires_grad=True)
ad.split_k(q, q, q).sum().backward()
print({"triton", "torch_npu", "torch._dynamo"} & set(sys.modules), torch.cuda.is_initialized())
"""
    result = python("-c", code, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert result.stdout == "set() False\n", result.stderr


def test_built_in_plugins_come_through_entry_points():
    assert {"reference", "triton", "sm90", "cudnn", "ascend"} <= {
        record.name for record in ad.backends()
    }
    assert status("reference").available
    assert ad.devices()[-1].type == "cpu"


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_a_plugin_that_fails_to_load_stops_nothing_else(
    error, tmp_path, monkeypatch, fresh_warnings
):
    install(tmp_path, monkeypatch, f"raise {error}('undefined symbol: xyz')")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ad.floyd(**sample("floyd"))
        ad.split_k(**sample("split_k"))
    (warning,) = caught
    assert warning.category is ad.BackendWarning
    assert f"{error}: undefined symbol: xyz" in str(warning.message)
    assert (status("stranger").available, status("stranger").origin) == (False, "a-stranger 1.0")
    with pytest.raises(ad.NoBackendError, match="undefined symbol"):
        ad.floyd(**sample("floyd"), backend="stranger")


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (plugin_of(backend=named("x")), "unknown hook 'attn_dispatch_backend'. Did you mean"),
        (types.SimpleNamespace(attn_dispatch_backends=lambda: []), "not marked with @hookimpl"),
        (types.SimpleNamespace(), "implements no hook"),
        (plugin_of(backends=named("x", 2)), "made for plugin API version 2; this is version 1"),
        (
            plugin_of(backends=named("triton")),
            "name 'triton' is already taken by the plugin 'triton'",
        ),
        (plugin_of(backends=named("x") + named("x")), "name 'x' is already taken"),
        (plugin_of(backends=named("My Chip")), "cannot be selected"),
        (plugin_of(backends=named("x")[0]), "returned Backend; expected a list of Backend"),
        (plugin_of(backends=None), "returned NoneType"),
        (plugin_of(ops=[ad.ops.floyd.SPEC]), "op name 'floyd' is already taken"),
    ],
)
def test_a_faulty_plugin_is_set_aside_with_the_reason(plugin, reason):
    with plugged_in(plugin, "faulty"):
        assert reason in status("faulty").reason
        assert ad.explain("floyd", **sample("floyd")).backend == "reference"


def test_a_plugin_contributes_a_device_type():
    chip = Device(type="privateuseone", name="Acme One")
    kernels = [kernel(targets=[Target("privateuseone")])]
    backends = [Backend(name="acme", api_version=1, kernels=kernels)]
    with plugged_in(plugin_of(backends=backends)):
        assert status("acme").reason == "no suitable device: it needs privateuseone"
    with plugged_in(plugin_of(backends=backends, devices=[DeviceProbe(chip.type, lambda: [chip])])):
        assert ad.devices()[0] == chip
        assert registry.device_record(torch.device("privateuseone:0")) == chip
        assert status("acme").available
    with plugged_in(plugin_of(backends=backends, devices=[DeviceProbe(chip.type, lambda: 1 / 0)])):
        assert "device probe failed: ZeroDivisionError" in status("acme").reason
        assert ad.devices()[-1].type == "cpu"


def test_a_forward_only_plugin_gets_a_backward_from_another():
    log, call = [], sample("split_k", grad=True)
    with backend("forward", kernel("split_k", log=log)):
        (grad,) = torch.autograd.grad(ad.split_k(**call).sum(), call["q"])
    assert log == ["forward"]
    assert torch.equal(grad, torch.autograd.grad(ad.split_k(**call).sum(), call["q"])[0])


class PoolArgs(NamedTuple):
    x: torch.Tensor
    temperature: float


def test_a_plugin_adds_an_op_that_is_called_compiled_and_checked():
    def normalize(x, *, temperature=1.0):
        return PoolArgs(x, temperature)

    def formula(args):
        scores = args.x @ args.x.mT / args.temperature
        return scores.softmax(-1) @ args.x, scores.logsumexp(-1)

    def forward(problem, args, result):
        for buffer, value in zip(result, formula(args), strict=False):
            buffer.copy_(value)

    case = Case(
        "warm", lambda make: {"x": make.randn(2, 5, 4), "temperature": 3.0}, [torch.float32]
    )
    spec = OpSpec(
        name="pool",
        tensors=(TensorArg("x"),),
        normalize=normalize,
        dense=formula,
        cases=lambda: [case],
    )
    limits = {"targets": [Target("cpu")], "dtypes": [torch.float32], "options": {"temperature"}}
    kernels = [Kernel(op="pool", direction="forward", run=forward, rank=0, **limits)]
    x = torch.randn(3, 4)
    with plugged_in(
        plugin_of(ops=[spec], backends=[Backend(name="p", api_version=1, kernels=kernels)])
    ):
        out = ad.call("pool", x, temperature=2.0)
        compiled = torch.compile(
            lambda x: ad.call("pool", x, temperature=2.0), fullgraph=True, backend="eager"
        )
        assert torch.equal(compiled(x), out)
        with pytest.raises(ad.InvalidInputError, match="`temperature` is a tensor"):
            ad.call("pool", x, temperature=torch.tensor(2.0))
        assert [o.status for o in run_cells(cells(op="pool"))] == ["passed", "declined"]
    assert torch.equal(out, formula(PoolArgs(x, 2.0))[0])
    with pytest.raises(ad.InvalidInputError, match="unknown op"):
        ad.call("pool", x, temperature=2.0)


@pytest.mark.parametrize(
    "fields",
    [
        {"rank": "10"},
        {"run": "module:f"},
        {"dtypes": ["float32"]},
        {"options": "mask"},
        {"targets": ["cpu"]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_malformed_kernel_record_names_its_field(fields):
    with pytest.raises(TypeError, match=f"^{next(iter(fields))} is"):
        kernel(**fields)


def test_one_architecture_is_not_taken_for_a_set_of_letters():
    with pytest.raises(TypeError, match="architectures is a string"):
        Target("cuda", architectures="sm_90")


@pytest.mark.parametrize("names", [(80, 90), 90, [None]])
def test_architectures_must_be_names(names):
    with pytest.raises(TypeError, match="architectures is"):
        Target("cuda", architectures=names)


def test_a_plugin_that_exits_at_import_is_set_aside(tmp_path, monkeypatch, fresh_warnings):
    install(tmp_path, monkeypatch, "import sys; sys.exit('no licence')")
    assert ad.explain("floyd", **sample("floyd")).backend == "reference"
    assert "SystemExit: no licence" in status("stranger").reason


def test_an_interrupted_discovery_starts_again(fresh_warnings, monkeypatch):
    monkeypatch.setattr(registry, "_catalog", None)
    monkeypatch.setattr(registry, "_discovered", False)
    interrupt = mock.patch("importlib.metadata.EntryPoint.load", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        ad.floyd(**sample("floyd"))
    assert ad.explain("floyd", **sample("floyd")).backend == "reference"
    assert len({record.name for record in ad.backends()}) == len(ad.backends())


def leave(*_):
    sys.exit(3)


class Touchy:
    def __contains__(self, architecture):
        return int(architecture) > 80


def one_backend(*kernels, **fields):
    return plugin_of(backends=[Backend(name="x", api_version=1, kernels=kernels, **fields)])


@pytest.mark.parametrize(
    "plugin",
    [
        types.SimpleNamespace(attn_dispatch_backends=hookimpl(lambda: leave())),
        one_backend(kernel(), probe=leave),
        one_backend(kernel(), load=leave),
        one_backend(kernel(check=leave)),
        one_backend(kernel(rank=leave)),
        one_backend(kernel(check=lambda problem: [404])),
        one_backend(kernel(targets=[Target(architectures=Touchy())])),
        plugin_of(devices=[DeviceProbe("cpu", leave)]),
        plugin_of(devices=[DeviceProbe("cpu", lambda: ["cpu:0"])]),
        plugin_of(devices=[DeviceProbe(["cpu"], list)]),
    ],
)
def test_no_fault_of_a_plugin_reaches_a_healthy_call(plugin, fresh_warnings):
    call = sample("floyd")
    with plugged_in(plugin), warnings.catch_warnings():
        warnings.simplefilter("ignore", ad.BackendWarning)
        assert torch.equal(ad.floyd(**call), ad.floyd(**call, backend="reference"))
        assert "forward reference: chosen" in str(ad.explain("floyd", **call))
        assert status("reference").available
        assert ad.devices()[-1].type == "cpu"
