import pytest
import torch.distributed as dist
from worlds import World

WORLDS = []


def pytest_runtest_teardown(item, nextitem):
    """Idle ranks poll their sockets, which would slow all later tests."""
    if nextitem and nextitem.path.parent != item.path.parent:
        for world in WORLDS:
            world.close()


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs gloo")
    by_size = {size: World(size, tmp_path_factory) for size in (2, 3, 4)}
    WORLDS.extend(by_size.values())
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
