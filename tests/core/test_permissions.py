"""`allow_8bit` bars no kernel, and reaches only a forward without gradients."""

import pytest
import torch
from helpers import REFERENCE, backend, kernel, leaves, sample

import attn_dispatch as ad
from attn_dispatch.testing import cells, run_cell

pytestmark = pytest.mark.parametrize("op", ["block_sparse", "sliding_tile"])


def needs_permission(problem):
    if not problem.args.allow_8bit:
        yield "needs `allow_8bit`"


def test_a_kernel_that_never_heard_of_it_runs_as_ever(op):
    call, log = sample(op), []
    with backend("old", kernel(op, log=log, options=set())):
        assert torch.equal(ad.call(op, **call, allow_8bit=True), ad.call(op, **call))
    assert log == ["forward", "forward"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_kernel_that_needs_it_runs_only_with_it_and_without_gradients(op, compiled):
    function, log = getattr(ad, op), []
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with backend("narrow", kernel(op, log=log, check=needs_permission)):
        function(**sample(op))
        training = sample(op, grad=True)
        torch.autograd.grad(function(**training, allow_8bit=True).sum(), leaves(training))
        assert log == []
        function(**sample(op), allow_8bit=True)
        assert log == ["forward"]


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
