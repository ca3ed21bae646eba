"""A real PostgreSQL on loopback, which asks for a password."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from outlast.system.ports import free_ports

PASSWORD = "only-for-loopback-7f3a"


def programs():
    """The folder of PostgreSQL's programs, or None."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


@contextmanager
def postgres():
    """Yields a URL that lacks only the database's name."""
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="outlast-postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        (Path(folder) / "password").write_text(PASSWORD)

        def call(program, *arguments):
            options = {"user": user, "cwd": folder, "capture_output": True, "text": True}
            done = subprocess.run([programs() / program, "-D", "data", *arguments], **options)
            assert done.returncode == 0, done.stdout + done.stderr

        call("initdb", "--no-sync", "--encoding=UTF8", "--locale=C", "-U", "tests", "--pwfile=password", "-A", "md5")
        [port] = free_ports(1)
        settings = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        call("pg_ctl", "--wait", "--timeout=120", "-l", "log", "-o", settings, "start")
        try:
            yield f"postgresql://tests:{PASSWORD}@127.0.0.1:{port}"
        finally:
            call("pg_ctl", "--wait", "-m", "immediate", "stop")
