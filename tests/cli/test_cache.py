"""`outlast cache`."""

import json
import subprocess
import sys

import pytest
from support.service import small_job

from outlast import InputError, cache_usage, free_cache
from outlast.storage import cache

USER = """
from outlast.storage import cache
cache.save_json("eval_rows", 32 * "a", [])
print(flush=True)
input()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / "cache"))
    return tmp_path


def test_freeing_takes_all_that_a_run_cached_and_nothing_else(project, command, run_job):
    assert "holds nothing" in command("cache", "--free") and not (project / "cache").exists()
    job = small_job(project, exports={})
    job["train"] |= {"duration": "1steps", "kernels": "plain"}
    run_job(job)
    names = ("notes.txt", "tokens/mine.txt", "models/llama/config.json", f"other/{32 * 'a'}")
    mine = [project / "cache" / name for name in names]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")

    def files():
        return {file for file in (project / "cache").rglob("*") if file.is_file() and file.name != cache.IN_USE}

    usage = json.loads(command("cache", "--json"))
    assert usage == cache_usage() and usage["bytes"] == sum(file.stat().st_size for file in files() - set(mine))
    assert "tokenized rows" in command("cache")
    command("cache", "--free", typed="n\n", status=1)
    assert cache_usage() == usage
    assert "Freed" in command("cache", "--free", typed="y\n")
    assert files() == set(mine) and cache_usage()["bytes"] == 0


def test_nothing_is_freed_while_another_process_or_a_supervisor_uses_the_cache(project, command):
    with subprocess.Popen([sys.executable, "-c", USER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        assert "is in use" in command("cache", "--free", "--yes", status=2)
        user.kill()
    with cache.in_use(), pytest.raises(InputError, match="nothing was deleted"):
        free_cache()
    assert cache.load_json("eval_rows", 32 * "a") == []
    assert free_cache()["kinds"].keys() == {"eval_rows"} and cache.load_json("eval_rows", 32 * "a") is None
