import pytest
from support.jobs import spec_of
from transformers import AutoTokenizer

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.models.chat.response_parser import stop_token_ids
from outlast.models.chat.tokenizer import load_tokenizer


def load(tokenizer=None, **data):
    model = {"architecture": {"model_type": "qwen3"}, "tokenizer": tokenizer}
    return load_tokenizer(spec_of(read_job({"model": model, "data": {"train": "a.txt", **data}})))


def test_bytes_survives_saving_with_its_chat_template(tmp_path):
    load().save_pretrained(tmp_path)
    stock, text = AutoTokenizer.from_pretrained(tmp_path), " a , é\r\n\0🙂"
    assert stock.encode(text) == list(text.encode())
    assert stock.decode(stock.encode(text)) == text
    assert (len(stock), stop_token_ids(stock)) == (257, [256])
    asked = stock.apply_chat_template([{"role": "user", "content": "Q"}], add_generation_prompt=True, tokenize=False)
    assert asked == "### User:\nQ\n\n### Assistant:\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a\n{% for %}", r"t\.jinja:2: "),
        ("{prompt}", "prints no message"),
        ("{{ 1 / 0 }}", "fails on"),
        (None, "No such file"),
    ],
)
def test_a_broken_template_is_named(template, message, tmp_path):
    if template:
        (tmp_path / "t.jinja").write_text(template)
    with pytest.raises(InputError, match=message) as caught:
        load(chat_template=str(tmp_path / "t.jinja"))
    assert caught.value.key == "data.chat_template"


@pytest.mark.parametrize("files", [{}, {"tokenizer.json": "{"}])
def test_a_folder_without_a_usable_tokenizer_is_refused(files, tmp_path):
    for name, text in {"config.json": '{"model_type": "qwen3"}', **files}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"Set model\.tokenizer"):
        load(str(tmp_path))
