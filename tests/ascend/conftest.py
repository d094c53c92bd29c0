import os
import sys
import types

import npu_stand_ins
import npu_wheel
import pytest
import torch

from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch._select import registry
from attn_dispatch.testing import pretend_device
from attn_dispatch_ascend.runtime import SPARSE_OPS, VENDOR_OPS


@pytest.fixture(scope="session")
def wheel():
    try:
        return npu_wheel.fetch()
    except npu_wheel.DownloadError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def vendor_interface(wheel):
    schemas, shapes = wheel.schemas(), wheel.shape_functions()
    return {op: (schemas[op], shapes[op]) for op in (*VENDOR_OPS, *SPARSE_OPS.values())}


@pytest.fixture
def fresh_probes():
    """Probes run once in a process, and these tests change what they find."""
    if "torch_npu" in sys.modules:
        pytest.skip("torch_npu is real here: run `attn-dispatch check --backend ascend`")

    def forget():
        registry.missing_software.cache_clear()
        registry.probe_devices.cache_clear()
        registry.changed()

    forget()
    yield
    sys.modules.pop("torch_npu", None)
    forget()


def _shapes(results):
    return [(t.shape, t.dtype) if isinstance(t, torch.Tensor) else t for t in results]


def _cpu_kernel(op, calls):
    def kernel(*args, **kwargs):
        overload = getattr(torch.ops.npu, op).default
        parameters = overload._schema.arguments
        given = [*zip(parameters, args, strict=False)]
        given += [(p, kwargs[p.name]) for p in parameters if p.name in kwargs]
        named = {
            p.name: value
            for p, value in given
            if isinstance(value, torch.Tensor)
            or not (p.has_default_value() and value == p.default_value)
        }
        calls.append((op, named))
        results = getattr(npu_stand_ins, op)(**named)
        meta = {n: t.to("meta") if isinstance(t, torch.Tensor) else t for n, t in named.items()}
        assert _shapes(results) == _shapes(overload(**meta)), "the vendor infers other shapes"
        return results

    return kernel


@pytest.fixture
def vendor_calls(vendor_interface, fresh_probes):
    """Defines `torch.ops.npu` by the wheel's schemas. Lists each call as (op, arguments)."""
    calls = []
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for op, (schema, shape_function) in vendor_interface.items():
            library.define(schema)
            library.impl(op, shape_function, "Meta")
            library.impl(op, _cpu_kernel(op, calls), "CPU")
        yield calls


@pytest.fixture
def torch_npu(fresh_probes):
    """An imported torch_npu that pairs with this torch and sees no device."""
    module = sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    module.__version__ = f"{torch.__version__.split('+')[0]}.post1"
    module.npu = types.SimpleNamespace(is_available=lambda: False)
    module.npu.utils = types.SimpleNamespace(get_cann_version=lambda: "9.1.0")
    return module


@pytest.fixture
def npu(vendor_calls, torch_npu):
    """CPU tensors count as on an A2, whose ops are the stand-ins. Lists the vendor's calls."""
    with pretend_device(KNOWN_DEVICES["910b"]):
        yield vendor_calls
