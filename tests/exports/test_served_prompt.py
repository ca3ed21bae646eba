"""An export's template gives the prompts of training, in transformers, llama-server and Ollama."""

import pytest
from support import tokenizers
from support.evals import planned, write_rows
from support.jobs import data_of, export_warnings, score_export, write_export
from support.runtimes import llama_server, ollama
from support.serving import AFTER, BEFORE, FORMAT, TOOLS, calls, exported, exported_from, result, turn
from support.templates import tokenizer_with
from transformers import AutoTokenizer

from outlast.data.prompting.prompts import load_prompts
from outlast.data.prompting.shared_form import prompt_form
from outlast.exports import exporter
from outlast.job.loader import read_job
from outlast.job.resolved import ModelJob
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.template import ChatTemplate, as_parts
from outlast.models.chat.tokenizer import DEFAULT_TEMPLATE
from outlast.runs.journal.metadata import RunMetadata
from outlast.workers.run_inputs import export_source_of

SYSTEM = 'Say """{{ .No }} \x02 {% raw %}'
TALK = [turn("user", " 7 é\n"), turn("assistant", "Yes. "), turn("user", "And 8?")]
CONVERSATIONS = [TALK[:1], TALK, [turn("system", "Be brief. "), *TALK]]
WITH_TOOLS = [
    TALK[:1],
    [turn("system", "Be brief."), TALK[2], calls("Oslo"), result("Oslo")],
    [TALK[2], calls("Oslo"), result("Oslo"), *TALK[1:], calls("Cork"), result("Cork")],
]
TWO_CALLS = [TALK[2], calls("Oslo", "Cork", content="Let me look."), result("Oslo"), result("Cork")]


def formatted(turns):
    return [it | {"content": BEFORE + it["content"] + AFTER} if it["role"] == "user" else it for it in turns]


def trained(plan, turns, tools=None, **kwargs):
    text = ChatTemplate(plan.tokenizer).render(turns, tools, True, kwargs)
    return plan.tokenizer.encode(text, add_special_tokens=False)


def in_llama_server(post, turns, **more):
    prompt = post("apply-template", messages=turns, **more)["prompt"]
    return post("tokenize", content=prompt, add_special=True)["tokens"]


def assert_same_in_ollama(chat, plan, sent, expected, **more):
    """It shows the prompt's text, and the number of its tokens."""
    shown = chat(sent, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]
    tokenizer = plan.tokenizer
    bos = tokenizer.bos_token if expected[0] == tokenizer.bos_token_id else ""
    assert tokenizer.decode(tokenizer.encode(bos + shown, add_special_tokens=False)) == tokenizer.decode(expected)
    assert chat(sent, options={"num_predict": 1}, **more)["prompt_eval_count"] == len(expected)


@pytest.mark.parametrize("template", ["smollm2", "gemma3", "smolvlm"])
def test_transformers_puts_the_format_around_bare_text_once(template, tmp_path):
    plan, folder = exported(tmp_path, tokenizer_with(template), format="hf", row_format=FORMAT, system=SYSTEM)
    stock = AutoTokenizer.from_pretrained(folder)

    def served(turns):
        return stock.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)

    held_out = load_prompts(None, data_of(plan.job), plan.tokenizer, "data")[0]
    assert served([turn("user", held_out.row["text"])]) == held_out.tokens
    for turns in CONVERSATIONS:
        if template == "smolvlm":  # it reads only lists of parts
            assert served([it | {"content": as_parts(it["content"])} for it in turns]) == trained(
                plan, formatted(turns)
            )
        else:
            assert served(turns) == served(formatted(turns)) == trained(plan, formatted(turns))
    assert served([turn("user", as_parts("cra") + as_parts("sh"))]) == trained(plan, formatted([turn("user", "crash")]))
    score_export(plan.job, "it", folder)  # it refuses an export whose template is not that of training


def test_a_run_from_an_export_has_its_own_format_and_a_conversion_keeps_the_old_one(tmp_path):
    first, folder = exported(tmp_path, tokenizers.smollm(), format="hf", row_format=FORMAT)
    for name, data, question in [("new", {"row_format": FORMAT | {"prompt": "B: {text}"}}, "B: a"), ("none", {}, "a")]:
        plan, later = exported_from(folder, tmp_path / name, **data)
        assert plan.tokenizer.chat_template == first.tokenizer.chat_template
        served = AutoTokenizer.from_pretrained(later).apply_chat_template([turn("user", "a")], tokenize=False)
        assert served == ChatTemplate(first.tokenizer).render([turn("user", question)])
    (converted := tmp_path / "converted").mkdir()
    write_export(planned(folder, exports={"it": {"format": "gguf"}}).job, "it", None, converted)
    with llama_server(converted / "model.gguf") as post:
        assert in_llama_server(post, TALK) == trained(first, formatted(TALK))


TICKET = {"prompt": "A: {text}", "completion": "{label}"}


@pytest.mark.parametrize(
    ("data", "form"),
    [
        ({"format": TICKET | {"prompt": '{"a": "{text}"} {{it}} {text}!'}}, PromptForm(('{"a": "', '"} {it} ', "!"))),
        ({"format": {"instruction": "Sort."}, "columns": {"input": "text"}}, PromptForm(("Sort.\n\n", ""))),
        ({"format": TICKET | {"system": "Sort."}}, PromptForm(("A: ", ""), "Sort.")),
        ({"format": TICKET | {"system": "For {team}."}}, PromptForm(("A: ", ""))),
        ({"format": TICKET | {"prompt": "{team}: {text}"}}, PromptForm()),
        ({"format": {"text": "A: {text}"}}, PromptForm()),
        ({"train": [{"path": "tickets", "format": TICKET}]}, PromptForm(("A: ", ""))),
        (
            {"train": ["tickets", "tickets", "prose"], "format": TICKET | {"prompt": "A: {team}"}},
            PromptForm(("A: ", "")),
        ),
        ({"train": ["tickets", "chats"], "format": TICKET}, PromptForm()),
        (
            {"train": ["tickets", {"path": "tickets", "format": {"prompt": "B: {text}"}}], "format": TICKET},
            PromptForm(),
        ),
    ],
)
def test_only_a_form_that_every_prompt_has_is_carried(data, form, tmp_path):
    rows = {
        "tickets": {"text": "a", "label": "b", "team": "c"},
        "chats": {"messages": TALK[:2]},
        "prose": {"text": "a"},
    }
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in rows.items()}
    sources = [{"path": it} if isinstance(it, str) else it for it in data.get("train", ["tickets"])]
    data = data | {"train": [source | {"path": paths[source["path"]]} for source in sources]}
    job = ModelJob.of(read_job({"model": {"architecture": {"model_type": "llama"}}, "data": data}))
    assert prompt_form(job.data_spec(pairs=False), tokenizers.smollm()) == form
    assert form.unfill(form.fill("x y")) == "x y"


SWITCHED = """{%- if enable_thinking is not defined %}{%- set enable_thinking = true %}{%- endif %}
{{- '<|im_start|>system\\n' + ('/think' if enable_thinking else '/no_think') + '<|im_end|>' }}
{%- for it in messages %}{{ '<|im_start|>' + it.role + '\\n' + it.content + '<|im_end|>' }}{% endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' + ('' if enable_thinking else '<think>\\n\\n</think>\\n') }}
{%- endif %}"""
CASES = {
    "thinking that the system turn names": (tokenizers.qwen, {"template": SWITCHED}),
    "a format": (tokenizers.smollm, {"row_format": FORMAT, "system": SYSTEM}),
    "a format's system": (tokenizers.gemma, {"model_type": "gemma3_text", "row_format": FORMAT | {"system": "Sort."}}),
    "no thinking": (tokenizers.qwen, {"model_type": "qwen3", "template_kwargs": {"enable_thinking": False}}),
    "thinking": (tokenizers.qwen, {"model_type": "qwen3"}),
    "no thinking by default": (tokenizers.qwen, {"template": "qwen3_5_nothink"}),
    "a date of its own": (tokenizers.llama_3, {"template": "llama3_1"}),
    "markers that swallow spaces": (tokenizers.phi_4, {}),
    "the default template": (tokenizers.smollm, {"template": "{{ bos_token }}{{ pad_token }}" + DEFAULT_TEMPLATE}),
}
CALLING = {"no thinking": True, "thinking": True, "a date of its own": False, "the default template": True}
"""For each template that takes tools in JSON, whether it takes two calls at once."""


def requests_of(case):
    """What a client sends, the turns that training would have had, and the tools."""
    settings = CASES[case][1]
    for turns in CONVERSATIONS:
        expected = formatted(turns) if "row_format" in settings else turns
        if "system" in settings.get("row_format", ()) and turns[0]["role"] != "system":
            expected = [turn("system", "Sort."), *expected]
        yield turns, expected, None
        if expected != turns:
            yield expected, expected, None
    for turns in [*WITH_TOOLS, *[TWO_CALLS] * CALLING[case]] if case in CALLING else ():
        yield turns, turns, TOOLS


@pytest.mark.parametrize("case", CASES)
def test_llama_server_builds_the_prompt_of_training(case, tmp_path):
    plan, folder = exported(tmp_path, CASES[case][0](), **CASES[case][1])
    with llama_server(folder / "model.gguf") as post:
        for sent, expected, tools in requests_of(case):
            served = in_llama_server(post, sent, **({"tools": tools} if tools else {}))
            assert plan.tokenizer.decode(served) == plan.tokenizer.decode(trained(plan, expected, tools))
            assert served == trained(plan, expected, tools)
        assert in_llama_server(post, [turn("user", as_parts("a"))]) == in_llama_server(post, [turn("user", "a")])
        if "thinking" in case:
            is_off = case.startswith("no")
            switch = {"force_enable_thinking": True} if is_off else {"enable_thinking": False}
            served = in_llama_server(post, TALK, chat_template_kwargs=switch)
            assert served == trained(plan, TALK, enable_thinking=is_off) != trained(plan, TALK)
    score_export(plan.job, "it", folder)  # it refuses an export whose template is not that of training


@pytest.mark.cluster
def test_ollama_builds_the_prompt_of_training(tmp_path, subtests):
    made = {case: exported(tmp_path / str(n), CASES[case][0](), **CASES[case][1]) for n, case in enumerate(CASES)}
    with ollama(tmp_path / "0/export", tmp_path / "ollama") as chat:
        for case, (plan, folder) in made.items():
            with subtests.test(case):
                chat.create(folder)
                for sent, expected, tools in requests_of(case):
                    assert_same_in_ollama(chat, plan, sent, trained(plan, expected, tools), tools=tools)
                if case.startswith("thinking"):
                    assert_same_in_ollama(chat, plan, TALK, trained(plan, TALK, enable_thinking=False), think=False)
                    assert_same_in_ollama(chat, plan, TALK, trained(plan, TALK), think=True)
                if case == "thinking":
                    turns = [TALK[2], calls("Oslo", thinking="Hm.", reasoning_content="Hm."), result("Oslo")]
                    assert_same_in_ollama(chat, plan, turns, trained(plan, turns, TOOLS), tools=TOOLS)


@pytest.mark.cluster
def test_ollama_refuses_a_conversation_that_its_template_cannot_follow(tmp_path):
    numbered = "{% for it in messages %}{{ it.role }} {{ loop.revindex }}: {{ it.content }}{{ eos_token }}{% endfor %}"
    plan, folder = exported(tmp_path, tokenizers.smollm(), template=numbered)
    assert "may refuse a conversation's later turns" in export_warnings(plan)[0]
    with ollama(folder, tmp_path / "ollama") as chat:
        assert_same_in_ollama(chat, plan, TALK[:1], trained(plan, TALK[:1]))
        assert "use llama-server" in chat(TALK, may_fail=True)["error"]


def test_a_model_of_running_text_continues_the_last_message(tmp_path):
    plan, folder = exported(tmp_path, tokenizers.llama_3())
    source = export_source_of(plan.job, facts=RunMetadata(converses=False))
    exporter.write_export(source, plan.job.exports["it"], "it", folder)
    with llama_server(folder / "model.gguf") as post:
        assert in_llama_server(post, TALK) == plan.tokenizer.encode("And 8?")
        assert post("v1/chat/completions", messages=TALK, max_tokens=0)["usage"]["prompt_tokens"] > 1
