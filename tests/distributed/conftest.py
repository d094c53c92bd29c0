import pytest
import torch.distributed as dist
from worlds import World


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs gloo")
    by_size = {size: World(size, tmp_path_factory) for size in (2, 3, 4)}
    yield by_size
    for world in by_size.values():
        world.close()


@pytest.fixture(params=[2, 3], ids="{}ranks".format)
def world(request, worlds):
    return worlds[request.param]


@pytest.fixture
def square(worlds):
    """Four ranks, for a 2x2 mesh."""
    return worlds[4]
