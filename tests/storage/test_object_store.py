import hashlib
import json
import os
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from support.object_server import SILENCE, ObjectServer, error
from support.s3 import KEYS

from outlast.errors import InputError, RefusedError, StorageError
from outlast.storage.cloud_accounts import account_for
from outlast.storage.hashed_files import digest, read_checked
from outlast.storage.object_store import ObjectStore, Pacer
from outlast.storage.store import Store, open_store

URL = "s3://bucket/run"
TWO_PARTS = bytes(range(251)) * 70_000


@pytest.fixture
def server(tmp_path, monkeypatch):
    """With no keys and no region, and an empty home folder."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    (tmp_path / ".aws").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    with closing(ObjectServer()) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def store(server, monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    return open_store(URL, 60)


# obstore itself repeats 429 and 5xx twice, so it takes three of those to reach us.
@pytest.mark.parametrize(
    ("request_line", "reply", "times"),
    [
        ("PUT .*partNumber=2", error(404, "NoSuchUpload"), 1),
        ("POST .*uploadId", error(404, "NoSuchUpload"), 1),
        ("POST .*uploadId", error(409, "ConditionalRequestConflict"), 1),
        ("POST .*uploadId", error(400, "InvalidPart"), 1),
        ("POST .*uploadId", error(200, "InternalError"), 3),
        ("POST .*uploadId", error(200, "ServiceUnavailable"), 1),
        ("POST .*uploads", error(409, "OperationAborted"), 1),
    ],
    ids=lambda value: str(value[0]) if isinstance(value, tuple) else None,
)
def test_an_upload_that_the_server_drops_is_made_again(server, store, request_line, reply, times):
    server.answer(request_line, reply, times)
    store.write("big", TWO_PARTS)
    assert server.objects["/bucket/run/big"] == TWO_PARTS and not server.scripted


@pytest.mark.parametrize(
    ("status", "code", "times"),
    [
        (409, "ConditionalRequestConflict", 1),
        (409, "OperationAborted", 1),
        (404, "NoSuchKey", 1),
        (400, "RequestTimeout", 1),
        (400, "ExpiredToken", 1),
        (403, "RequestTimeTooSkewed", 1),
        (503, "SlowDown", 3),
    ],
)
def test_a_passing_refusal_is_retried(server, store, status, code, times):
    for request_line in ("PUT .*/written", "PUT .*/created", "POST .*delete"):
        server.answer(request_line, error(status, code), times)
    store.write("written", b"one")
    assert store.create("created", b"two")
    store.delete("absent")
    assert server.objects == {"/bucket/run/written": b"one", "/bucket/run/created": b"two"} and not server.scripted


def test_a_conflict_that_never_ends_is_given_up(server, store):
    server.answer("PUT", error(409, "ConditionalRequestConflict"), 1000)
    with pytest.raises(StorageError, match="neither created nor read"):
        open_store(URL, 0.1).create("entry", b"mine")


@pytest.mark.parametrize(
    ("reply", "kind", "advice"),
    [
        (error(404, "NoSuchBucket"), RefusedError, "bucket's name"),
        (error(301, "PermanentRedirect"), RefusedError, "AWS_REGION"),
        (error(400, "AuthorizationHeaderMalformed"), RefusedError, "AWS_REGION"),
        (error(400, "ExpiredToken", more="<Token-0>hunter22</Token-0>"), StorageError, "ExpiredToken. Renew"),
    ],
    ids=["no bucket", "redirect", "region", "expired"],
)
def test_a_refused_read_says_what_to_do_and_is_not_damage(server, store, reply, kind, advice):
    server.answer("GET", reply, 100)
    with pytest.raises(StorageError, match=advice) as raised:
        read_checked(open_store(URL, 0), "file", digest(b""))
    assert type(raised.value) is kind and "hunter22" not in str(raised.value)


def test_an_upload_gets_the_time_that_a_slow_link_needs(server, store):
    server.bytes_per_second, data = 1 << 20, bytes(1 << 20)
    Store(URL, ObjectStore(URL, silence_seconds=0.25), 60).write("slow", data)
    assert server.objects["/bucket/run/slow"] == data


@pytest.mark.long
def test_a_checkpoint_goes_up_at_4_mbit_a_second_in_one_try(server, store):
    server.bytes_per_second = 500_000
    store.write("slow", TWO_PARTS)
    assert server.objects["/bucket/run/slow"] == TWO_PARTS and not store.errors


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_a_silent_server_is_noticed(server, store, size):
    server.answer("PUT", SILENCE, 100)
    with pytest.raises(StorageError, match="timed out"):
        Store(URL, ObjectStore(URL, silence_seconds=0.1), 0).write("file", bytes(size))


def test_only_repeated_writes_to_one_object_wait():
    now, began = [0.0], []
    pacer = Pacer(True, lambda: now[0], lambda seconds: now.append(now.pop() + seconds))
    for path in "abaab":
        with pacer.turn(path):
            began.append(now[0])
            now[0] += 0.25
    assert began == [0, 0.25, 1.25, 2.5, 2.75]


@pytest.mark.parametrize(
    ("url", "endpoint", "is_paced"),
    [
        ("gs://bucket/run", "", True),
        ("s3://bucket/run", "https://storage.googleapis.com", True),
        ("s3://bucket/run", "https://0a1b.eu.r2.cloudflarestorage.com", True),
        ("https://0a1b.r2.cloudflarestorage.com/bucket/run", "", True),
        ("s3://bucket/run", "https://s3.eu-west-1.amazonaws.com", False),
        ("abfss://box@account.dfs.core.windows.net/run", "", False),
    ],
)
def test_only_gcs_and_r2_are_paced_from_the_start(store, monkeypatch, url, endpoint, is_paced):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    assert ObjectStore(url).pacer.is_on == is_paced  # which makes no request


def test_a_store_that_answers_429_gets_one_write_a_second(server, store):
    server.answer("PUT", error(429, "TooManyRequests"), 3)
    store.write("progress", b"1")
    assert not store.create("progress", b"2")
    store.delete("progress")
    times = [request.time for request in server.requests if not request.line.startswith("GET")][2:]
    assert len(times) == 4 and min(after - before for before, after in pairwise(times)) >= 1


def signed_with(server):
    """The access key and the region of the last request."""
    key, _, region, *_ = server.requests[-1].headers["Authorization"].partition("Credential=")[2].split("/")
    return key, region


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(server, tmp_path, monkeypatch):
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id=USUAL\naws_secret_access_key=s\n[lab]\naws_access_key_id=LAB\naws_secret_access_key=s"
    )
    (tmp_path / ".aws/config").write_text(
        f"[default]\nregion=eu-west-1\n[profile lab]\nregion=ap-south-1\nendpoint_url={server.url}"
    )

    def signed_after(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
        open_store(URL, 0).names()
        return signed_with(server)

    assert signed_after() == ("USUAL", "eu-west-1")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert account_for(URL)[0] == server.url
    assert signed_after() == ("LAB", "ap-south-1")
    assert signed_after(AWS_ENDPOINT_URL=server.url, AWS_ACCESS_KEY_ID="ENV", AWS_SECRET_ACCESS_KEY="s") == (
        "ENV",
        "ap-south-1",
    )
    assert signed_after(AWS_REGION="us-west-2", AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="") == ("LAB", "us-west-2")
    with pytest.raises(InputError, match="AWS_PROFILE"):
        signed_after(AWS_PROFILE="misspelt")


def test_keys_that_another_program_renews_are_read_again(server, tmp_path):
    keys = "[default]\naws_access_key_id={}\naws_secret_access_key=s\naws_session_token=t"
    (tmp_path / ".aws/credentials").write_text(keys.format("OLD"))
    store = open_store(URL, 60)
    store.write("file", b"1")
    (tmp_path / ".aws/credentials").write_text(keys.format("NEW"))
    server.answer("PUT", error(400, "ExpiredToken", "The provided token has expired."))
    store.write("file", b"2")
    assert signed_with(server)[0] == "NEW"


def test_an_sso_sign_in_is_used_and_one_that_has_run_out_is_named(server, tmp_path, monkeypatch):
    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))  # set at import
    (tmp_path / ".aws/config").write_text(
        "[default]\nsso_start_url=https://lab.example/start\nsso_region=eu-west-1\nsso_account_id=111122223333\n"
        "sso_role_name=Train\nregion=eu-north-1"
    )
    with pytest.raises(StorageError, match="aws sso login"):
        open_store(URL, 0).names()
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    token = {"accessToken": "signed-in", "expiresAt": f"{tomorrow:%Y-%m-%dT%H:%M:%SZ}"}
    (cache / f"{hashlib.sha1(b'https://lab.example/start').hexdigest()}.json").write_text(json.dumps(token))
    keys = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": tomorrow.timestamp() * 1e3}
    # AWS_ENDPOINT_URL stands for every service, the SSO portal too.
    server.answer("GET /federation/credentials.*role_name=Train", (200, json.dumps({"roleCredentials": keys}).encode()))
    open_store(URL, 0).names()
    assert signed_with(server) == ("SSO", "eu-north-1")


def test_with_no_account_and_no_metadata_service_the_store_says_so(server, monkeypatch):
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
    with pytest.raises(RefusedError, match="Unable to locate credentials"):
        open_store(URL, 0).names()
    assert not server.requests


def test_an_abfss_url_is_opened_with_the_account_of_az_login(server, tmp_path, monkeypatch):
    token = {"accessToken": "from-az", "expiresOn": "2099-01-01 00:00:00.000000", "tokenType": "Bearer"}
    (tmp_path / "az").write_text(f"#!{sys.executable}\nprint({json.dumps(token)!r})")
    (tmp_path / "az").chmod(0o755)
    (tmp_path / ".azure").mkdir()
    (tmp_path / ".azure/azureProfile.json").write_text('{"subscriptions": [{"isDefault": true}]}', "utf-8-sig")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", server.url)
    url = "abfss://box@account.dfs.core.windows.net/run"
    assert account_for(url)[1], "obstore would ask the metadata service"
    open_store(url, 0).write("file", b"1")
    assert server.objects == {"/box/run/file": b"1"}
    assert server.requests[-1].headers["Authorization"] == "Bearer from-az"
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", "sig=given")
    open_store(url, 0).write("file", b"2")
    assert "sig=given" in server.requests[-1].line and "Authorization" not in server.requests[-1].headers
