"""A tiny model that has learned a few replies by heart, behind a real server."""

import pytest
from support.evals import write_rows
from support.hosting import LEARNED, client_of, finished_run
from support.models import tiny_model

import outlast


@pytest.fixture(scope="session")
def parrot(tmp_path_factory, spawner):
    folder = tmp_path_factory.mktemp("parrot")
    rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", **reply}]}
        | ({"tools": tools} if tools else {})
        for question, (reply, tools) in LEARNED.items()
    ]
    job = {
        "model": {
            "pretrained": str(tiny_model(folder / "base", "llama", hidden_size=64, max_position_embeddings=1024))
        },
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows)), "validation": 0},
        "train": {"duration": "180steps", "batch_size": len(rows), "lr": 8e-3, "precision": "fp32"},
    }
    return finished_run(job, folder / "parrot", spawner)


@pytest.fixture(scope="module")
def server(parrot):
    with outlast.host(parrot, port=0, max_requests=8, cache_gb=0.05, display=outlast.Display()) as server:
        yield server


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client
