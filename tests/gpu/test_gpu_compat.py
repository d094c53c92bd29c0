"""The compat functions under Inductor's CUDA graphs."""

import pytest
import torch
from compat_steps import STEPS, Data, results
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("step", STEPS)
def test_replays_on_new_data(step):
    torch.compiler.reset()
    counters.clear()
    # The first call warms up, the second records, and the others replay.
    for number in range(4):
        function, arguments = step(Data("cuda", torch.float16, 2, number))
        expected = results(function, arguments)
        torch.compiler.cudagraph_mark_step_begin()
        compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
        for result, eager in zip(results(compiled, arguments), expected, strict=True):
            assert (result.float() - eager.float()).norm() <= 4e-3 * eager.float().norm()
    assert counters["inductor"]["cudagraph_skips"] == 0
    manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    assert manager is not None and any(manager.roots.values()), "no CUDA graph was recorded"
