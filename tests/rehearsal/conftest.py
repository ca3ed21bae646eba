from contextlib import closing

import pytest
from support.template import shared_spawner


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    """The only place where a rehearsed process finds models by their hub names."""
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="session")
def spawner(token_cache, hub_cache):
    """The template of processes that have fake GPUs."""
    with closing(shared_spawner(first="rehearsal.stage")) as rehearsing:
        rehearsing._environment |= {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
        yield rehearsing
