import pytest
from support.needs import sample_data


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)], ids=["ci", "elsewhere"])
@pytest.mark.parametrize("folder", ["", "no/such/folder"])
def test_a_test_that_lacks_its_sample_data_fails_under_ci_and_skips_elsewhere(ci, outcome, folder, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("OUTLAST_TEST_DATA", folder)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="OUTLAST_TEST_DATA") as raised:
        sample_data()
    assert raised.type is outcome.Exception
