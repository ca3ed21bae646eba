import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support.jobs import data_of, spec_of
from support.models import tiny_model
from support.training import learner_of

from outlast.data.formats.conversation import Conversation
from outlast.data.prompting.prompts import prompt_tokens
from outlast.data.sampling.batches import Batch
from outlast.data.sampling.training_data import load_data
from outlast.data.tokenize.marked_spans import SpanFinder
from outlast.errors import InputError
from outlast.job.recorded import as_recorded
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.chat.response_parser import stop_token_ids
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.training.planning.plan import plan_training
from outlast.training.planning.template_warnings import template_warnings, untrained_tokens

TURNS = [
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": " assistant "},
]
CALL = {"type": "function", "id": "abcdefgh1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOL_TURNS = [
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefgh1", "name": "weather"},
    {"role": "assistant", "content": "ANSWER"},
]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}"
)


def chat_tokenizer(template, adds_bos=False):
    tokenizer = bytes_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<|start|>", "<|end|>"]})
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
        )
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, ["yes<|end|>", " assistant <|end|>"]),
        (CHATML.replace("m.content", "m.content | trim"), ["yes<|end|>", "assistant<|end|>"]),
        (
            CHATML.replace("{{ m.content", "{{ '<think></think>' if loop.last }}{{ m.content"),
            ["yes<|end|>", " assistant <|end|>"],
        ),
        (CHATML.replace("<|end|>", "{{ eos_token if loop.last else '<|end|>' }}"), ["yes<|end|>", " assistant ¶"]),
        (CHATML.replace("<|end|>", " <|end|>") + "{{ eos_token }}", ["yes <|end|>", " assistant  <|end|>"]),
    ],
    ids=["no generation markers", "trims", "prefixes the last turn", "ends the last turn otherwise", "adds an EOS"],
)
def test_in_one_rendering_only_assistant_text_is_learned(template, expected):
    tokenizer = chat_tokenizer(template)
    replies = [index for index, turn in enumerate(TURNS) if turn["role"] == "assistant"]
    text, spans, _ = SpanFinder(ChatTemplate(tokenizer)).find(Conversation(TURNS, replies))
    assert text == tokenizer.apply_chat_template(TURNS, tokenize=False)
    assert [text[start:end].replace(tokenizer.eos_token, "¶") for start, end in spans] == expected


@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, None, "none", "text"])
def test_there_is_one_bos_and_the_stop_token_is_learned_though_it_is_the_pad(template, write, make_job, tmp_path):
    chat_tokenizer(template if template and "{" in template else None, adds_bos=True).save_pretrained(tmp_path / "t")
    model = {"architecture": {"model_type": "qwen3"}, "tokenizer": str(tmp_path / "t")}
    path = write([{"text": "one"} if template == "text" else {"messages": TURNS[:2]}])
    job = make_job(path, model=model, chat_template="none" if template == "none" else None)
    tokenizer = load_tokenizer(spec_of(job))
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    (row,) = load_data(data_of(job), tokenizer).train[0]
    assert (row.tokens == tokenizer.bos_token_id).nonzero()[0].tolist() == [0]
    assert row.tokens[row.loss_mask][-1] == stop_token_ids(tokenizer)[0]
    if template != "text":
        assert prompt_tokens(TURNS[:1], tokenizer) == row.tokens[: row.loss_mask.argmax()].tolist()


def test_an_overfitted_model_stops(write, make_job, tmp_path):
    from transformers import AutoModelForCausalLM

    from outlast.kernels.forward import Forward

    job = make_job(write([{"prompt": "Q", "completion": "yes"}]), model={"pretrained": str(tiny_model(tmp_path / "m"))})
    tokenizer, model = load_tokenizer(spec_of(job)), AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    example, forward = load_data(data_of(job), tokenizer).train[0], Forward(model, "fp32", "plain")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        forward.summed_loss(example).backward()
        optimizer.step()
    prompt = prompt_tokens([{"role": "user", "content": "Q"}], tokenizer)
    output = model.generate(torch.tensor([prompt]), max_new_tokens=20, eos_token_id=stop_token_ids(tokenizer))
    assert tokenizer.decode(output[0, len(prompt) :]) == "yes<|endoftext|>"


@pytest.mark.parametrize(
    ("template", "turns", "lost"),
    [
        (CHATML, TOOL_TURNS, "tool calls"),
        (CHATML.replace("messages", "messages if m.role != 'tool'"), TOOL_TURNS, "tool calls or their results"),
        (
            CHATML.replace("messages", "messages if m.role != 'system'"),
            [{"role": "system", "content": "S!"}, *TURNS],
            "system turns",
        ),
    ],
)
def test_a_template_that_drops_part_of_a_row_is_an_error_even_when_skipping(template, turns, lost, write, make_job):
    job = make_job(write([{"messages": TURNS}, {"messages": turns}]), on_bad_row="skip")
    with pytest.raises(InputError, match=rf":2: the chat template drops {lost}, .*Set data\.chat_template"):
        load_data(data_of(job), chat_tokenizer(template))


@pytest.mark.parametrize(
    ("template", "row", "warning"),
    [
        (CHATML, {"messages": [TURNS[0], {**TURNS[1], "reasoning_content": "hm"}]}, "leaves out the reasoning"),
        (CHATML, {"prompt": "<|start|>user\nQ<|end|>", "completion": "A"}, "chat_template=none"),
        (CHATML, {"messages": [{"role": "user", "content": ""}, TURNS[1]]}, "a user turn is empty"),
    ],
)
def test_what_would_go_unseen_is_warned_of(template, row, warning, write, make_job):
    job, tokenizer = make_job(write([row])), chat_tokenizer(template)
    (found,) = load_data(data_of(job), tokenizer).warnings + template_warnings(spec_of(job), tokenizer)
    assert warning in found


@pytest.fixture
def untrained_of(make_job):
    def untrained_of(path, **settings):
        spec = spec_of(make_job(path, **settings))
        return untrained_tokens(spec, load_tokenizer(spec))

    return untrained_of


def test_chat_tokens_that_were_never_trained_are_found(write, untrained_of, tmp_path):
    folder, path = tiny_model(tmp_path / "base", vocab_size=260), write([{"messages": TURNS}])
    model = {"pretrained": str(folder), "lora": {}}
    chat_tokenizer(None).save_pretrained(folder)
    assert not untrained_of(path, model=model)
    assert untrained_of(path, model=model, chat_template=write(CHATML, "chatml.jinja")) == ["<|start|>", "<|end|>"]

    chat_tokenizer(CHATML).save_pretrained(folder)  # a base model that comes with a template
    assert not untrained_of(path, model=model)
    for untrained in (0.0, 0.02):
        weights = load_file(folder / "model.safetensors")
        weights["model.embed_tokens.weight"][258:] = untrained
        save_file(weights, folder / "model.safetensors")
        assert untrained_of(path, model=model) == ["<|start|>", "<|end|>"]
    assert not untrained_of(path, model={"pretrained": str(folder)})

    (folder / "model.safetensors").unlink()  # as with a hub model before its download
    assert untrained_of(path, model=model) == ["<|end|>"]
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, 259]}')
    assert not untrained_of(path, model=model)


def test_lora_trains_those_tokens_unless_the_run_began_without_them(write, make_job, tmp_path):
    folder = tiny_model(tmp_path / "base", vocab_size=260)
    chat_tokenizer(None).save_pretrained(folder)
    model = {"pretrained": str(folder), "lora": {}}
    job = make_job(write([{"messages": TURNS}]), model=model, chat_template=write(CHATML, "chatml.jinja"))
    plan = plan_training(job)
    assert plan.job.model.lora.tokens == ["<|start|>", "<|end|>"]
    learner = learner_of(plan)
    gradients, _ = learner.gradients(Batch.of(plan.data.train, [0]))
    rows = [each for name, each in zip(learner.strategy.weights, gradients, strict=True) if "trainable_tokens" in name]
    assert rows and all(len(each) == 2 and each.any(1).all() for each in rows)
    assert plan.facts["trained_parameters"] == sum(each.numel() for each in gradients)

    began = plan.job.model_dump(mode="json")
    assert plan_training(as_recorded(job, began)).job.model == plan.job.model
    del began["model"]["lora"]["tokens"]
    continued = plan_training(as_recorded(job, began))
    assert continued.job.model.lora.tokens == [] and "may not learn to stop" in str(continued.warnings)


@pytest.mark.slow
def test_a_real_instruct_model_has_no_such_tokens_and_its_base_has(write, untrained_of):
    path, instruct = write([{"messages": TURNS}]), "HuggingFaceTB/SmolLM2-135M-Instruct"
    from outlast.models.hub.files import model_folder

    for name in (instruct, "HuggingFaceTB/SmolLM2-135M"):
        model_folder(name, weights=True, key="model")
        untrained = untrained_of(path, model={"pretrained": name, "tokenizer": instruct, "lora": {}})
        assert bool(untrained) == (name != instruct)
