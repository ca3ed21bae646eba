import asyncio
import json
import logging

import httpx2
import pytest

import outlast


def test_the_functions_and_the_commands_keep_the_same_users(command):
    with pytest.raises(outlast.InputError, match="not a server's folder"):
        outlast.list_users(dir="lab")
    added = outlast.add_user("ada", dir="lab", budget="2h", admin=True)
    assert (added["budget_seconds"], added["admin"], added["key"][:8]) == (7200, True, "outlast_")
    assert "The key of bob (trusted)" in command("user", "add", "bob", "--dir", "lab", "--budget", "1h", "--trusted")
    assert outlast.set_budget("bob", "+1h", dir="lab")["balance_seconds"] == 7200
    assert outlast.revoke_user("ada", dir="lab")["revoked"]
    users = outlast.list_users(dir="lab")
    assert users == json.loads(command("user", "list", "--dir", "lab", "--json"))
    assert [(user["name"], user["revoked"]) for user in users] == [("ada", True), ("bob", False)]


def test_a_server_and_a_dashboard_start_and_stop_inside_an_event_loop(tmp_path, capsys):
    key = outlast.add_user("ada", dir=tmp_path / "lab", budget="1h")["key"]
    handlers = list(logging.getLogger().handlers)

    async def cell():
        for _ in range(2):  # The first server has let go of the folder.
            with outlast.serve(tmp_path / "lab", port=0, slots=1) as server:
                assert outlast.Client(server.url, key).account()["balance_seconds"] == 3600
        with outlast.dashboard(tmp_path, port=0) as dashboard:
            assert httpx2.get(dashboard.url, trust_env=False).status_code == 200
        with pytest.raises(httpx2.ConnectError):
            httpx2.get(dashboard.url, trust_env=False)

    asyncio.run(cell())
    assert capsys.readouterr() == ("", "") and logging.getLogger().handlers == handlers
    with pytest.raises(outlast.InputError, match="port must be at most"):
        outlast.dashboard(tmp_path, port=70000)
