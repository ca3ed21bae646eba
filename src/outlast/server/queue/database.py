"""The server's tables: users, the queue and charges. What a run did is in its journal, and never here.

Amounts are whole milliseconds of one rank, so that sums are exact.
"""

from pathlib import Path
from typing import TypeAlias

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock

from outlast.errors import InputError, OutlastError
from outlast.text import needs_extra

UserRow: TypeAlias = sa.Row
"""A row of `users`."""
RunRow: TypeAlias = sa.Row
"""A row of `runs` without its `job`, and with its owner's name as `user` and their `last_start`."""

metadata = sa.MetaData()

users = sa.Table(
    "users",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.String(64), nullable=False, unique=True),
    sa.Column("key_hash", sa.String(64), unique=True),  # null once revoked
    sa.Column("trusted", sa.Boolean, nullable=False),
    sa.Column("admin", sa.Boolean, nullable=False),
    sa.Column("budget", sa.BigInteger, nullable=False),
    sa.Column("reserved", sa.BigInteger, nullable=False, default=0),
    sa.Column("charged", sa.BigInteger, nullable=False, default=0),
    sa.Column("last_start", sa.Double, nullable=False, default=0),  # when a run of theirs last started
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("user_id", sa.Integer, sa.ForeignKey("users.id"), nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("job", sa.Text, nullable=False),  # JSON, with `upload://` paths
    sa.Column("ranks", sa.Integer, nullable=False),
    sa.Column("state", sa.String(16), nullable=False),
    sa.Column("message", sa.Text, nullable=False, default=""),
    sa.Column("cancelled", sa.Boolean, nullable=False, default=False),
    sa.Column("slots", sa.JSON, nullable=False, default=[]),  # the numbers of the slots that the run holds
    sa.Column("turn", sa.Integer, nullable=False, default=1),  # rises each time that the run is queued again
    sa.Column("old_entries", sa.Integer, nullable=False, default=0),  # journal entries from earlier turns
    sa.Column("reserved", sa.BigInteger, nullable=False),
    sa.Column("charged", sa.BigInteger, nullable=False, default=0),
    sa.Column("submitted", sa.Double, nullable=False),
    sa.Index("runs_by_state", "state"),
    sa.Index("runs_by_user", "user_id", "submitted"),
)

charges = sa.Table(
    "charges",
    metadata,
    sa.Column("run_id", sa.String(32), sa.ForeignKey("runs.id"), primary_key=True),
    sa.Column("turn", sa.Integer, primary_key=True),
    sa.Column("reserved", sa.BigInteger, nullable=False),
    sa.Column("charged", sa.BigInteger, nullable=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.CheckConstraint("charged >= 0 AND charged <= reserved", name="within_reservation"),
)


def open_database(folder: Path, url: str | None = None) -> sa.Engine:
    """Open the database of a server's folder, and migrate it to this release's schema.

    The database is SQLite, in the folder, unless a PostgreSQL URL is given now or was given before. The folder
    remembers that URL, without its password.
    """
    url_file = folder / "database-url"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        remembered_url = url_file.read_text() if url_file.exists() else ""
        address = _database_address(url or remembered_url, folder)
        engine = _create_engine(address)
        with FileLock(folder / "migration.lock"):
            _migrate(engine)
            if url:
                without_password = address._replace(password=None).difference_update_query(["password", "sslpassword"])
                url_file.write_text(without_password.render_as_string())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Choose another folder with --dir.") from None
    except sa.exc.DBAPIError as error:
        raise OutlastError(f"The database cannot be opened: {str(error.orig).splitlines()[0]}.") from None
    return engine


def _database_address(url: str, folder: Path) -> sa.URL:
    """Return SQLAlchemy's address for a PostgreSQL URL. With no URL, create a private SQLite file and address that."""
    if not url:
        file = folder / "outlast.sqlite"
        file.touch(mode=0o600)
        return sa.URL.create("sqlite", database=str(file))
    try:
        address = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        address = None
    if not address or address.get_backend_name() not in ("postgres", "postgresql"):
        raise InputError("The database's URL must look like postgresql://USER@HOST/NAME. Leave it out for SQLite.")
    return address.set(drivername="postgresql+psycopg")


def _create_engine(address: sa.URL) -> sa.Engine:
    is_sqlite = address.drivername == "sqlite"
    timeouts = {"timeout": 60} if is_sqlite else {"connect_timeout": 10}
    try:
        # There is a connection for each of the web server's 40 threads, so that no request waits for another's.
        engine = sa.create_engine(address, connect_args=timeouts, hide_parameters=True, pool_size=41, max_overflow=4)
    except ModuleNotFoundError:
        raise InputError(f"PostgreSQL {needs_extra('postgres')}") from None
    if is_sqlite:
        sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys=ON"))
    return engine


def _migrate(engine: sa.Engine) -> None:
    """Apply the migrations that the database lacks, all in one transaction."""
    config = Config()
    config.set_main_option("script_location", "outlast.server.queue:migrations")
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            # The driver would commit each CREATE by itself, and a kill would leave half a schema.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError:
            raise InputError("The database was written by a newer outlast. Upgrade to open it.") from None
