import asyncio
import signal
import threading
from contextlib import closing

import pytest
from support.service import Server

from outlast import Client, InputError, OutlastError
from outlast.server.config import ServerConfig
from outlast.server.http.app import start_server
from outlast.server.queue import accounts
from outlast.server.queue.database import open_database


def test_a_server_starts_inside_an_event_loop_and_stopping_it_frees_its_folder_and_port(tmp_path, capsys):
    key = accounts.add_user(open_database(tmp_path), "ada", "1h")
    threads_before = set(threading.enumerate())

    async def as_in_a_notebook(port):
        with start_server(ServerConfig(tmp_path), None, "127.0.0.1", port) as server:
            assert Client(server.url, key).account()["name"] == "ada"
            assert server.url in server.notes[0]
            with pytest.raises(InputError, match="Another server"):
                start_server(ServerConfig(tmp_path), None, "127.0.0.1", 0)
            ours = [thread for thread in threading.enumerate() if thread.name.endswith("(run)")]
        assert len(set(ours) - threads_before) == 2 and not any(t.is_alive() for t in set(ours) - threads_before)
        return server.url

    url = asyncio.run(as_in_a_notebook(0))
    assert asyncio.run(as_in_a_notebook(int(url.rpartition(":")[2]))) == url
    with pytest.raises(OutlastError, match="does not answer"):
        Client(url, key, patience=0).account()
    assert capsys.readouterr().out == ""


def test_sigterm_ends_the_command_quietly(tmp_path):
    with closing(Server(tmp_path / "lab")) as server:
        server.process.terminate()
        assert server.process.wait(120) == -signal.SIGTERM
        assert "Traceback" not in server.log.read_text()
