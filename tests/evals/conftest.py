import pytest
from support.evals import lively_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("model"))
