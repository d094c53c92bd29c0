"""The core works when torch's private names are gone."""

import os
from pathlib import Path

import pytest
from helpers import python

HERE = Path(__file__).parent


def test_the_core_passes_its_tests_with_every_private_name_unused():
    files = ("autograd", "compile", "invalid_input", "odd_tensors", "selection", "visibility")
    # Left out: tests of the eager path and of sparing compilations, and the slow Inductor.
    chosen = (
        "not (eager_only or short_way or cache_is_bounded or inductor or pins_the or dynamic_size)"
    )
    arguments = ["-q", "-x", "-k", chosen, *(str(HERE / f"test_{name}.py") for name in files)]
    result = python("-m", "pytest", *arguments, env=os.environ | {"ATTN_DISPATCH_PUBLIC_ONLY": "1"})
    assert result.returncode == 0, result.stdout[-3000:]


GONE = """
import torch
{hide}
import attn_dispatch as ad
from attn_dispatch.testing import dense
{restore}
for shape, dtype in 2 * [((1, 2, 3, 4), torch.float32), ((1, 3, 2, 4), torch.float64)]:
    q = torch.randn(shape, dtype=dtype, requires_grad=True)
    outs = ad.split_k(q, q, q), dense("split_k", q, q, q)[0]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), q)) for out in outs))
q = torch.randn(1, 2, 3, 4, requires_grad=True)
with torch.autocast("cpu"):
    assert ad.split_k(q, q, q).dtype == torch.bfloat16
"""


@pytest.mark.parametrize(
    "names",
    [
        ["_C._dynamo.guards.TensorGuards", "_C._dynamo.guards._empty_strided_cuda"],
        ["_C._get_deterministic_algorithms", "_C._are_functorch_transforms_active"],
        ["_C._len_torch_dispatch_stack", "utils._python_dispatch.TorchDispatchMode"],
        ["autograd.forward_ad._current_level", "autograd.profiler._is_profiler_enabled"],
    ],
    ids=lambda names: names[0].rpartition(".")[2],
)
def test_a_name_that_is_gone_at_import_has_a_fallback(names):
    # torch itself still needs them afterwards.
    hide = "\n".join(f"kept{n} = torch.{name}; del torch.{name}" for n, name in enumerate(names))
    restore = "\n".join(f"torch.{name} = kept{n}" for n, name in enumerate(names))
    result = python("-c", GONE.format(hide=hide, restore=restore))
    assert result.returncode == 0, result.stderr
