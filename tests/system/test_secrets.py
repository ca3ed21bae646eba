"""Every value here is made up."""

import pytest

from outlast import InputError
from outlast.job.loader import read_job
from outlast.supervisor.start import check_environment
from outlast.system.secrets import looks_secret, masker

# A connection string, and its secret as a program that has parsed it would print it.
STRINGS = [
    ("DefaultEndpointsProtocol=https;AccountName=a;AccountKey=Zm9v+YmFy/Ng==;EndpointSuffix=a.test", "Zm9v+YmFy/Ng=="),
    ("Endpoint=sb://a.test/;SharedAccessKeyName=root;SharedAccessKey=c2hhcmVk=", "c2hhcmVk="),
    ("BlobEndpoint=https://a.test;SharedAccessSignature=sv=2022&sig=c2lnbmF0%2BdXJl%3D&sp=r", "c2lnbmF0+dXJl="),
    ("https://a.test/box?sv=2022-11-02&sp=r&sig=c2lnbmF0dXJl%3D", "c2lnbmF0dXJl%3D"),
    ("postgresql+psycopg://ada:tr0ub%40dor@db.test:5432/lab", "tr0ub@dor"),
    ("mongodb://ada:sl/ash@ed1@one.test:27017,two.test:27017/lab", "sl/ash@ed1"),
    ("redis://:hunter22@cache.test:6379/0", "hunter22"),
    ("https://0123456789abcdefghijklmn@git.test/lab.git", "0123456789abcdefghijklmn"),
    ("Driver={ODBC Driver 18};Server=db.test;Uid=ada;Pwd={semi;colon}}1};Encrypt=yes", "semi;colon}1"),
    ("PWD=hunter22;UID=ada", "hunter22"),
    ("Server=db.test;User Id=ada;Password=hunter22;", "hunter22"),
    ("host=db.test user=ada password='two words'", "two words"),
    ("jdbc:mysql://db.test/lab?user=ada&password=hunter22&ssl=true", "hunter22"),
]


@pytest.mark.parametrize(("string", "secret"), STRINGS)
def test_a_connection_string_is_masked_under_any_name_and_so_is_its_secret_alone(string, secret):
    mask = masker({"WHERE": string})
    assert mask(f"it is {secret}.") == "it is ***."
    for each in (mask, masker({})):
        masked = each(f"connecting to {string!r}")
        assert "***" in masked and secret[:4] not in masked
    with pytest.raises(InputError, match="WHERE looks like a secret"):
        check_environment(read_job({"entrypoint": "any:any", "compute": {"env": {"WHERE": string}}}))


@pytest.mark.parametrize(
    "name", ["AZURE_STORAGE_CONNECTION_STRING", "SQLCONNSTR_lab", "SENTRY_DSN", "PGPASSWORD", "MYSQL_PWD", "BLOB_SAS"]
)
def test_a_variable_named_like_a_connection_string_is_masked_whatever_its_form(name):
    assert masker({name: "made-up"})("it is made-up") == "it is ***"


def test_ordinary_variables_and_text_stay_as_they_are():
    environment = {"PWD": "/home/ada/lab", "TOKENIZERS_PARALLELISM": "false", "HUB": "https://hub.test:8443/a@main"}
    assert not any(looks_secret(name, value) for name, value in environment.items())
    text = f"{environment}\nPWD=/home/ada/lab\nsig=0.53 key=lr az://box@lab.blob.core.windows.net/runs"
    assert masker(environment)(text) == text
