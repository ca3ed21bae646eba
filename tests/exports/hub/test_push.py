import json

import pytest
from support.evals import lively_model, moved_weights, planned, uneven_rows
from support.jobs import write_export

from outlast.errors import InputError, OutlastError
from outlast.exports.formats import FORMATS
from outlast.exports.hub import push as pushing

NAME = "me/tuned"
EXPORTS = {
    "hf": {},
    "adapter": {"format": "adapter"},
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "q8_0": {"format": "gguf"},
    "f16": {"format": "gguf", "quantization": "f16"},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Each export's settings and folder. Its card has the format's own rows and lines."""
    root, found = tmp_path_factory.mktemp("exports"), {}
    model = {"pretrained": str(lively_model(root / "base")), "lora": {}}
    plan = planned(model, data={"train": uneven_rows(root / "rows.jsonl")}, exports=EXPORTS)
    for name, export in plan.job.exports.items():
        folder, kind = root / name, FORMATS[export.format]
        folder.mkdir()
        write_export(plan.job, name, moved_weights(plan), folder)
        rows = [f"| {key} | {value} |" for key, value in kind.describe(plan.job.model_spec, folder)]
        (folder / "README.md").write_text("\n".join([*rows, str(kind.usage(plan.job.model_spec, folder))]))
        found[name] = export, folder
    return found


@pytest.fixture
def hub(writable_hub):
    writable_hub.uploads[NAME] = {}
    return writable_hub


@pytest.fixture
def push(hub, written):
    def push(name):
        export, folder = written[name]
        pushing.push(folder, pushing.open_repository(NAME, False, export), export, "Export")
        return dict(hub.uploads[NAME])

    return push


@pytest.mark.parametrize("names", [("hf", "q8_0", "f16"), ("q8_0", "f16", "int8"), ("f16", "adapter", "q8_0")])
def test_a_push_leaves_every_file_of_the_other_formats_as_it_was(push, written, names):
    before = {}
    for name in names:
        after = push(name)
        assert after.items() >= before.items()
        assert len(after) - len(before) == len(list(written[name][1].iterdir()))
        before = after


def test_a_second_quantization_gets_files_of_its_own_that_name_each_other(push, written):
    push("q8_0")
    files = push("f16")
    assert files["model-F16.gguf"] == (written["f16"][1] / "model.gguf").read_bytes()
    assert files["Modelfile-F16"].startswith(b"FROM ./model-F16.gguf\n")
    card = files["README-F16.md"].decode()
    assert "FOLDER/model-F16.gguf" in card and "FOLDER/Modelfile-F16" in card and "/model.gguf" not in card


@pytest.mark.parametrize("names", [("hf", "q8_0", "f16"), ("f16", "q8_0", "hf")])
def test_pushing_a_format_again_replaces_its_own_files(push, hub, names):
    for name in names:
        first = push(name)
    hub.uploads[NAME] = {path: data + b" " for path, data in first.items()}
    for name in reversed(names):
        last = push(name)
    assert last == first


def test_only_the_replaced_models_own_files_are_deleted(push, hub):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "additional_chat_templates/a.jinja"]
    theirs = ["README.md", "LICENSE", "step-5/model.safetensors", "step-5/adapter_config.json", "head.safetensors"]
    hub.uploads[NAME] = dict.fromkeys([*stale, *theirs, "model.gguf"], b"mine")
    push("hf")
    files = push("q8_0")
    assert {path for path, data in files.items() if data == b"mine"} == {*theirs, "model.gguf"}
    assert files.keys() >= {"README-hf.md", "README-Q8_0.md", "model-Q8_0.gguf", "model.safetensors"}


@pytest.mark.parametrize(("held", "pushed"), [("hf", "adapter"), ("adapter", "hf"), ("hf", "int8"), ("int8", "fp8")])
def test_a_model_in_another_format_is_not_replaced(push, hub, written, held, pushed):
    before = push(held)
    with pytest.raises(InputError, match=f"holds a model in the format {held} .* another repository"):
        pushing.open_repository(NAME, False, written[pushed][0])
    assert push(held) == before


def test_a_model_that_another_tool_quantized_is_not_replaced(push, hub):
    config = json.dumps({"quantization_config": {"quant_method": "awq"}}).encode()
    hub.uploads[NAME] = {"model.safetensors": b"mine", "config.json": config}
    with pytest.raises(InputError, match="format awq"):
        push("hf")


def test_a_repository_that_changed_since_it_was_listed_is_left_alone(push, hub):
    hub.commit = "0" * 40
    with pytest.raises(OutlastError, match="changed during the upload"):
        push("hf")
    assert not hub.uploads[NAME]
