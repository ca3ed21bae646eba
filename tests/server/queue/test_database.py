from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from support.postgres import PASSWORD
from support.s3 import Proxy
from support.service import Routes

from outlast import InputError, OutlastError
from outlast.server.queue import accounts, ledger
from outlast.server.queue.database import metadata, open_database

# Never regenerate this: it stands for the databases that the first release made.
FIRST_RELEASE = Path(__file__).with_name("first_release.sql")


def test_the_migrations_make_the_tables_that_the_code_uses(tmp_path, database):
    with open_database(tmp_path, database).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_database_of_the_first_release_opens(tmp_path):
    with sa.create_engine(f"sqlite:///{tmp_path}/outlast.sqlite").connect() as connection:
        connection.connection.executescript(FIRST_RELEASE.read_text())
    engine = open_database(tmp_path)
    ada = accounts.user_with_key(engine, "a key of the first release")
    assert accounts.account_of(ada)["balance_seconds"] == 7200 - 600 - 12.5
    [waiting] = ledger.unfinished(engine)
    assert ledger.job_of(engine, waiting.id)["data"]["train"] == [{"path": "upload://data.train.0.path/train.jsonl"}]
    ledger.cancel(engine, waiting)
    assert accounts.balance(accounts.all_users(engine)[0]) == 7_200_000 - 12_500


def test_a_database_of_a_later_release_is_refused(tmp_path):
    with open_database(tmp_path).begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="newer outlast"):
        open_database(tmp_path)


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_the_folder_remembers_its_database_but_not_the_password(tmp_path, database, monkeypatch):
    accounts.add_user(open_database(tmp_path, database), "ada", "1h")
    assert not any(PASSWORD in file.read_text() for file in tmp_path.iterdir())
    with pytest.raises(OutlastError, match="password") as error:
        open_database(tmp_path, database.replace(PASSWORD, "a-wrong-secret"))
    assert "a-wrong-secret" not in str(error.value)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert [user.name for user in accounts.all_users(open_database(tmp_path))] == ["ada"]


def test_a_key_is_stored_only_as_a_hash_and_a_new_one_keeps_the_account(tmp_path):
    engine = open_database(tmp_path)
    old = accounts.add_user(engine, "ada", "1h", trusted=True)
    assert not any(old.encode() in file.read_bytes() for file in tmp_path.iterdir())
    with pytest.raises(InputError, match="a user already"):
        accounts.add_user(engine, "ada", "2h")
    accounts.revoke(engine, "ada")
    user = accounts.user_with_key(engine, accounts.add_user(engine, "ada", None))
    assert (user.budget, user.trusted) == (3_600_000, True) and accounts.user_with_key(engine, old) is None


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_the_server_says_when_its_database_is_down_and_goes_on_when_it_is_back(tmp_path, database):
    address = sa.make_url(database)
    with closing(Proxy(address.port)) as proxy:
        through = address.set(port=sa.make_url(proxy.url).port).render_as_string(hide_password=False)
        with closing(Routes(tmp_path, through)) as routes:
            ada = routes.user("ada")
            proxy.down.set()
            replies = [routes.request("GET", "/api/me", "ada") for _ in range(2)]
            assert [(reply.status_code, PASSWORD in reply.text) for reply in replies] == [(503, False)] * 2
            proxy.down.clear()
            assert ada.account()["name"] == "ada"
