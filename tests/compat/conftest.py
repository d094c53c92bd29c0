import inspect

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def compiled():
    """Traces forward and backward as one graph, without the cost of generating code."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(
        function, fullgraph=True, backend="aot_eager", **options
    )


@pytest.fixture
def with_gradients():
    def run(function, tensors, *args, **options):
        """The output and the tensors' gradients, under one fixed upstream gradient."""
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = function(*leaves, *args, **options)
        out = out[0] if isinstance(out, tuple) else out
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        return [out, *torch.autograd.grad(out, leaves, upstream.bfloat16().to(out))]

    return run


@pytest.fixture
def signature_of():
    return lambda function: [
        (name, parameter.kind, parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
    ]
