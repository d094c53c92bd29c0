import pytest
import torch
from compat_steps import STEPS, Data, results
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close


def recording(graphs):
    def keep(graph, _):
        graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    torch.compiler.reset()
    return aot_autograd(fw_compiler=keep, bw_compiler=keep)


@pytest.mark.parametrize("step", STEPS)
def test_one_graph_serves_every_size(step):
    graphs, counts = [], []
    backend = recording(graphs)
    for size in (4, 5):
        function, arguments = step(Data("cpu", torch.float32, size, size))
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
        assert_close(results(compiled, arguments), results(function, arguments))
        counts.append(len(graphs))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("step", STEPS)
def test_the_graph_stays_on_the_device(step, monkeypatch):
    """On "meta", as on a GPU, whatever is made on the host shows, and no value can be read."""
    monkeypatch.setattr("attn_dispatch._runtime.traced.GRAPHED_DEVICES", ("meta",))
    monkeypatch.setattr("attn_dispatch._runtime.opaque.fits_in_graph", lambda *_: True)
    graphs = []
    function, arguments = step(Data("meta", torch.float16, 2, 0))
    results(torch.compile(function, fullgraph=True, backend=recording(graphs)), arguments)
    nodes = [node for graph in graphs for node in graph.graph.nodes]
    values = {node: node.meta.get("val") for node in nodes}
    assert any(torch.is_tensor(value) for value in values.values())
    assert [node for node, value in values.items() if torch.is_tensor(value) and value.is_cpu] == []
