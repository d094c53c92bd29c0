"""`allow_8bit` bars no kernel, and reaches only a forward without gradients."""

import contextlib
import io

import pytest
import torch
from helpers import REFERENCE, backend, kernel, leaves, sample
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch.plugin import Quantization, Rank
from attn_dispatch.testing import cells, forced_kernel, run_cell

pytestmark = pytest.mark.parametrize("op", ["block_sparse", "sliding_tile"])

E4M3 = torch.float8_e4m3fn
FORMATS = {"queries_and_keys": torch.int8, "weights": E4M3, "values": E4M3}


def needs_permission(problem):
    if not problem.args.allow_8bit:
        yield "needs `allow_8bit`"


def test_a_kernel_that_never_heard_of_it_runs_as_ever(op):
    call, log = sample(op), []
    with backend("old", kernel(op, log=log, options=set())):
        assert torch.equal(ad.call(op, **call, allow_8bit=True), ad.call(op, **call))
    assert log == ["forward", "forward"]


@pytest.mark.parametrize("needs", [{"check": needs_permission}, {"permission": "allow_8bit"}])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_kernel_that_needs_it_runs_only_with_it_and_without_gradients(op, compiled, needs):
    function, log = getattr(ad, op), []
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with backend("narrow", kernel(op, log=log, **needs)):
        function(**sample(op))
        training = sample(op, grad=True)
        torch.autograd.grad(function(**training, allow_8bit=True).sum(), leaves(training))
        assert log == []
        function(**sample(op), allow_8bit=True)
        assert log == ["forward"]
        function(**sample(op))
        function(**sample(op), allow_8bit=False)
        assert log == ["forward"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_with_parameters_gets_it_only_where_autograd_is_off(op, compiled):
    call, log, gain = sample(op), [], torch.nn.Parameter(torch.ones(()))

    def model(q):
        return ad.call(op, **call | {"q": q * gain}, allow_8bit=True)

    if compiled:
        torch.compiler.reset()
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    with backend("narrow", kernel(op, log=log, permission="allow_8bit")):
        for mode in (torch.no_grad, contextlib.nullcontext, torch.inference_mode) * 2:
            log.clear()
            with mode():
                model(call["q"])
            assert log == ([] if mode is contextlib.nullcontext else ["forward"])


@pytest.mark.parametrize(
    ("given", "grad", "used"), [(True, False, True), (False, False, False), (True, True, False)]
)
def test_an_exported_program_keeps_what_it_was_given(op, given, grad, used):
    call, log, stored = sample(op, grad=grad), [], io.BytesIO()
    tensors = {name: value for name, value in call.items() if torch.is_tensor(value)}

    class Layer(torch.nn.Module):
        def forward(self, tensors):
            return ad.call(op, **call | tensors, allow_8bit=given)

    torch.export.save(torch.export.export(Layer(), (tensors,)), stored)
    program = torch.export.load(stored).module()
    with backend("narrow", kernel(op, log=log, permission="allow_8bit")):
        out = program(tensors)
    assert (bool(log), out.requires_grad) == (used, grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_differentiates_the_exact_forward(op, reentrant):
    call, log = sample(op), []

    def layer(q):
        return ad.call(op, **call | {"q": q * 2}, allow_8bit=True)

    def garbage(problem, args, result):
        log.append("forward")
        result.out.fill_(1)
        result.lse.fill_(1)

    q = call["q"].requires_grad_()
    (expected,) = torch.autograd.grad(layer(q).sum(), q)
    with backend("narrow", kernel(op, run=garbage, permission="allow_8bit")):
        checkpoint(layer, q, use_reentrant=reentrant).sum().backward()
    assert torch.equal(q.grad, expected)
    assert len(log) == reentrant  # That kind's first pass runs under no_grad.


@pytest.mark.parametrize(
    ("given", "grad", "outcome"),
    [
        (False, False, "declined: needs `allow_8bit=True`"),
        (True, True, "declined: gradients are wanted, and `allow_8bit` holds only without them"),
        (False, True, "declined: needs `allow_8bit=True`; gradients are wanted"),
        (True, False, "eligible, but slower here: too few keys"),
    ],
)
def test_explain_says_why_it_is_not_used(op, given, grad, outcome):
    low = kernel(op, permission="allow_8bit", rank=lambda _: Rank(-1, "slower here: too few keys"))
    with backend("narrow", low):
        choice = ad.explain(op, **sample(op, grad=grad), allow_8bit=given)
    assert choice.backend == "reference"
    assert f"forward narrow: {outcome}" in str(choice)
    assert ("allow_8bit" in choice.summary) == given


def test_a_kernel_that_ranks_low_can_be_forced_but_still_needs_it(op):
    call, log = sample(op), []
    low = kernel(op, log=log, label="8", name="8-bit", permission="allow_8bit", rank=Rank(1, "x"))
    with backend("narrow", kernel(op, log=log, label="16"), low):
        ad.call(op, **call, allow_8bit=True)
        with forced_kernel("narrow", "8-bit"):
            ad.call(op, **call, allow_8bit=True)
            with pytest.raises(ad.NoBackendError, match="needs `allow_8bit=True`"):
                ad.call(op, **call)
        ad.call(op, **call, allow_8bit=True)
        with pytest.raises(ad.InvalidInputError, match="8-bit"), forced_kernel("narrow", "8bit"):
            pass
    assert log == ["16", "8", "16"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"error_rule": Quantization(**FORMATS)}, "without a permission"),
        ({"permission": "allow_8bit", "direction": "backward"}, "only a forward"),
        ({"permission": "allow_8bit", "private_lse": True}, "only a forward"),
        ({"permission": True}, "expected a name"),
        ({"permission": "allow_8bit", "error_rule": 0.05}, "expected a Quantization"),
        ({"permission": "allow_8bit", "error_rule": Quantization}, "expected a Quantization"),
        ({"permission": "x", "error_rule": Quantization(**FORMATS), "op": "floyd"}, "for floyd"),
    ],
)
def test_a_senseless_record_is_refused(op, fields, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        kernel(**{"op": op} | fields)


def test_senseless_formats_are_refused(op):
    for wrong in ({"values": "e4m3"}, {"weights": torch.bool}, {"largest_weight": 512}):
        with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
            Quantization(**FORMATS | wrong)


def test_an_unknown_permission_sets_the_plugin_aside(op):
    with backend("narrow", kernel(op, permission="allow_4bit")):
        (status,) = (status for status in ad.backends() if status.name == "narrow")
    assert "unknown permission 'allow_4bit'; the op has allow_8bit" in status.reason


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.05, "failed")])
def test_the_conformance_suite_judges_a_kernel_that_needs_it(op, factor, status):
    def in_8_bits(problem, args, *results):
        q, k, v = (t.to(torch.float8_e4m3fn).to(t.dtype) for t in args[:3])
        REFERENCE[op, "forward"].run(problem, args._replace(q=q, k=k, v=v * factor), *results)

    with backend("narrow", kernel(op, run=in_8_bits, check=needs_permission)):
        matrix = [c for c in cells(backend="narrow", device="cpu") if c.case == "allow_8bit"]
        assert {run_cell(cell).status for cell in matrix} == {status}


def test_it_is_a_flag(op):
    with pytest.raises(ad.InvalidInputError, match="allow_8bit"):
        ad.call(op, **sample(op), allow_8bit="yes")
