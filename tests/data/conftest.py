import json
from itertools import count

import pytest
from support.jobs import data_of, spec_of

from outlast.data.sampling.prompt_groups import group_prompts
from outlast.data.sampling.split import Ancestry, ancestry_from
from outlast.data.sampling.training_data import load_data
from outlast.job.loader import read_job
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.chat.tokenizer import load_tokenizer


@pytest.fixture
def write(tmp_path):
    """Save rows as JSON Lines, or text or bytes as they are."""
    numbers = count()

    def write(content, name=None):
        path = tmp_path / (name or f"rows{next(numbers)}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture(scope="session")
def make_job():
    def make_job(train, *, model=None, seed=0, objective=None, **data):
        data = {"train": train, "seq_len": 4096, "validation": 0, **data}
        model = model or {"architecture": {"model_type": "qwen3"}}
        return read_job({"seed": seed, "model": model, "data": data, "train": {"objective": objective}})

    return make_job


@pytest.fixture(scope="session")
def load(make_job):
    def load(train, **settings):
        job = make_job(train, **settings)
        return load_data(data_of(job), load_tokenizer(spec_of(job)))

    return load


@pytest.fixture(scope="session")
def shown():
    """Each row of each example as text, with what is learned in «» and EOS as ¶."""
    plain = bytes_tokenizer()

    def row_text(row, tokenizer):
        pieces = []
        for token, learned in zip(row.tokens.tolist(), row.loss_mask.tolist(), strict=True):
            if not pieces or pieces[-1][0] != learned:
                pieces.append((learned, []))
            pieces[-1][1].append(token)
        texts = [("«{}»" if learned else "{}").format(tokenizer.decode(tokens)) for learned, tokens in pieces]
        return "".join(texts).replace("<|endoftext|>", "¶")

    return lambda examples, tokenizer=plain: [row_text(row, tokenizer) for example in examples for row in example]


@pytest.fixture
def load_after(make_job):
    """Loads data as a run that starts from one which trained on `parent`."""

    def load(parent, train, **data):
        job = make_job(train, chat_template="none", **data)
        before = ancestry_from(group_prompts(parent.sources), parent.splits) if parent else Ancestry()
        return load_data(data_of(job), load_tokenizer(spec_of(job)), ancestry=lambda _: before)

    return load
