"""floyd's lengths and split_k's options on a GPU, where lengths are unchecked and graphs replay."""

import pytest
import torch
from gpu_calls import assert_same, step
from helpers import sample

import attn_dispatch as ad
from attn_dispatch.testing import Maker
from attn_dispatch.testing._verify import Trial
from attn_dispatch.testing.cases import floyd, split_k_options

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::attn_dispatch.BackendWarning")]


@pytest.mark.parametrize("backend", [None, "reference"])
def test_lengths_out_of_range_are_clamped(backend):
    make = Maker(torch.float16, "cuda")
    call = {n: t.requires_grad_() for n, t in floyd.operands(make, 4, 1, 18, 18, 18).items()}
    wild = make.ints([-(2**40), 2**40 + 3, 19, 5], torch.int64)
    results = [
        step("floyd", call | {"lengths": n, "backend": backend}) for n in (wild, wild.clamp(0, 18))
    ]
    assert_same(*results)


@pytest.mark.parametrize(("op", "name"), [("floyd", "lengths"), ("split_k", "k_scale")])
def test_inductors_graph_follows_values_that_change(op, name):
    torch.compiler.reset()
    call = sample(op, "plain" if op == "floyd" else "everything_fp8", torch.float16, device="cuda")
    compiled = torch.compile(
        lambda call: ad.call(op, **call) * 2, fullgraph=True, mode="reduce-overhead"
    )
    for value in (1, 2, 3, 4):
        call[name] = torch.tensor([value if op == "floyd" else value / 2], device="cuda")
        assert_same(compiled(call), ad.call(op, **call) * 2)


@pytest.mark.parametrize("name", ["softcap", "sinks", "fp8", "everything", "everything_fp8"])
def test_the_backward_of_reference_follows_a_fast_forward(name):
    [case] = [case for case in split_k_options.cases() if case.name == name]
    trial = Trial("split_k", case, Maker(torch.bfloat16, "cuda"), train=True)
    choice = trial.explain(["triton", "reference"])
    assert (choice.backend, choice.backward_backend) == ("triton", "reference")
    trial.judge(trial.run_watched(["triton", "reference"]))
