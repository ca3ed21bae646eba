import itertools
import random

import pytest
import torch
from support.evals import planned, scored, words, write_rows
from support.jobs import check_evals
from transformers import AutoModelForCausalLM, AutoTokenizer

from outlast.errors import InputError
from outlast.evals.icl import judge_output, prepare_task
from outlast.evals.icl_rows import fewshot_indices
from outlast.job.settings.evals import IclTask
from outlast.models.configs import load_config
from outlast.stats.intervals import share

GENERATION = "generation_task_with_answers"
STYLE = {"prompt_string": "Go.", "example_delimiter": "\n\n", "continuation_delimiter": "\nA: "}
STYLE |= {"question_prelimiter": "Q: ", "cot_delimiter": " so ", "max_seq_len": 150}


def task_rows(kind, count=7):
    generator = random.Random(1)

    def text():
        return words(generator)

    makers = {
        "language_modeling": lambda: {"context": f" {text()} ", "continuation": f"{text()}\n"},
        "multiple_choice": lambda: {"query": f"{text()} ", "choices": [text(), f" {text()}", text()], "gold": 1},
        "schema": lambda: {"context_options": [text(), text()], "continuation": f" {text()}", "gold": 0},
        GENERATION: lambda: {"context": text(), "chain_of_thought": text(), "answer": words(generator, 1)},
    }
    return [makers[kind]() for _ in range(count)]


@torch.no_grad()
def obvious(folder, kind, rows, shots, style):
    """One row and one option at a time, with no cache and no padding: each row's losses, or its generated text."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [{key: value.strip() if isinstance(value, str) else value for key, value in row.items()} for row in rows]
    between, colon = style.get("example_delimiter", "\n"), style.get("continuation_delimiter", " ")
    lead, cot, longest = (
        style.get("question_prelimiter", ""),
        style.get("cot_delimiter", ""),
        style.get("max_seq_len", 4096),
    )
    for row, picks in zip(rows, fewshot_indices(len(rows), shots, 1234), strict=True):
        before = style.get("prompt_string", "")
        for shot in (rows[pick] for pick in picks):
            gap = between if before else ""
            if kind == "schema":
                before += lead + gap + shot["context_options"][shot["gold"]] + colon + shot["continuation"]
            elif kind == "multiple_choice":
                before += gap + lead + shot["query"] + colon + shot["choices"][shot["gold"]]
            elif kind == GENERATION:
                before += gap + lead + shot["context"] + colon + shot["chain_of_thought"] + cot + shot["answer"]
            else:
                before += gap + lead + shot["context"] + colon + shot["continuation"]
        gap = between if before else ""
        if kind == "schema":
            asked = [lead + gap + option + (colon.rstrip() if before else "") for option in row["context_options"]]
        else:
            asked = [(gap + lead + row.get("query", row.get("context")) + colon).rstrip()]
        contexts = [tokenizer.encode(before) + tokenizer.encode(text) for text in asked]
        if kind == GENERATION:
            most = max(len((r["chain_of_thought"] + cot + r["answer"]).encode()) for r in rows) + (10 if cot else 0)
            tokens, new = contexts[0][-(longest - most) :], []
            while len(new) < most and (token := model(torch.tensor([tokens + new])).logits[0, -1].argmax()) != 256:
                new.append(int(token))
            yield tokenizer.decode(new)
            continue
        losses = []
        for context, answer in itertools.product(contexts, row.get("choices") or [row["continuation"]]):
            tokens = torch.tensor([(context + tokenizer.encode(answer))[-longest:]])
            labels = tokens.clone()
            labels[0, : -len(answer.encode())] = -100
            losses.append(model(tokens, labels=labels).loss.item())
        yield losses


@pytest.mark.parametrize(("shots", "style"), [(0, {}), (3, STYLE)], ids=["plain", "styled"])
@pytest.mark.parametrize("kind", ["language_modeling", "multiple_choice", "schema", GENERATION])
def test_each_type_agrees_with_the_obvious_way_at_any_batch_size(tmp_path, model, kind, shots, style):
    rows = task_rows(kind)
    expected = list(obvious(model, kind, rows, shots, style))
    task = {"dataset_uri": write_rows(tmp_path / "task.jsonl", rows), "icl_task_type": kind, "num_fewshot": shots}
    for batch_size in (1, 3, 7):
        result = scored(model, type="icl", batch_size=batch_size, **task, **style)
        for row, found, wanted in zip(rows, result.rows, expected, strict=True):
            if kind == GENERATION:
                assert found["output"] == wanted
            else:
                assert found["losses"] == pytest.approx(wanted, abs=1e-4)
            if "gold" in row:
                assert found["correct"] == (wanted.index(min(wanted)) == row["gold"])
        assert result.metrics[f"{shots}-shot/accuracy"] == sum(row["correct"] for row in result.rows) / 7
    assert bool(result.notes) == bool(style), "trimmed prompts are counted"


def test_language_modeling_needs_every_token_to_be_the_likeliest(tmp_path, model):
    stock = AutoModelForCausalLM.from_pretrained(model)
    contexts = [f"{number}" for number in range(60)]
    tokens = [torch.tensor([list(context.encode())]) for context in contexts]
    outputs = [bytes(token % 256 for token in stock.generate(t, max_new_tokens=2)[0, -2:].tolist()) for t in tokens]
    context, said = next((c, o.decode()) for c, o in zip(contexts, outputs, strict=True) if o.isalnum())
    rows = [{"context": context, "continuation": text} for text in (said, said[0] + "~", "~" + said[1])]
    path = write_rows(tmp_path / "task.jsonl", rows)
    result = scored(model, type="icl", dataset_uri=path, icl_task_type="language_modeling")
    assert [row["correct"] for row in result.rows] == [True, False, False]


def test_examples_are_llm_foundrys():
    assert list(itertools.islice(fewshot_indices(100, 3, 1234), 3)) == [[56, 99, 14], [0, 74, 11], [88, 4, 85]]


def test_a_row_is_never_its_own_example():
    for rows, shots in itertools.product((1, 2, 6), (0, 1, 5, 9)):
        for row, picks in enumerate(fewshot_indices(rows, shots, 1234)):
            assert row not in picks and len(set(picks)) == min(shots, rows - 1)


def test_limit_changes_no_prompt(tmp_path, model):
    path = write_rows(tmp_path / "task.jsonl", task_rows("multiple_choice"))
    task = {"type": "icl", "dataset_uri": path, "icl_task_type": "multiple_choice", "num_fewshot": 2, "batch_size": 1}
    assert scored(model, limit=3, **task).rows == scored(model, **task).rows[:3]


def test_ties_go_to_the_first_and_categories_have_their_own_scores(tmp_path, model):
    golds = [(0, "x"), (0, "x"), (1, "x"), (1, "y")]
    rows = [{"query": "q", "choices": ["same", "same"], "gold": gold, "category": name} for gold, name in golds]
    path = write_rows(tmp_path / "task.jsonl", rows)
    result = scored(model, type="icl", dataset_uri=path, icl_task_type="multiple_choice", has_categories=True)
    assert result.metrics == {"0-shot/accuracy": 0.5, "0-shot/x/accuracy": 2 / 3, "0-shot/y/accuracy": 0}
    assert result.estimate("0-shot/accuracy") == share(2, 4)
    assert result.estimate("0-shot/y/accuracy") == share(int(result.metrics["0-shot/y/accuracy"]), 1)


def test_only_the_preamble_has_special_tokens_and_a_continuation_gets_its_space(tmp_path, model):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, PreTrainedTokenizerFast

    vocabulary = {"<s>": 0, "</s>": 1, "q": 2, "Ġ": 3, "a": 4, "Ġa": 5, "Ċ": 6}
    backend = Tokenizer(models.BPE(vocabulary, [("Ġ", "a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    path = write_rows(tmp_path / "task.jsonl", [{"query": "q", "choices": ["a", " a"], "gold": 0}] * 2)
    settings = IclTask(dataset_uri=path, icl_task_type="multiple_choice")
    task = prepare_task(settings, 1, tokenizer, AutoConfig.from_pretrained(model), "evals.it")
    assert task.contexts(0) == [[[0, 2]]]
    assert task.contexts(1) == [[[0, 2, 5, 6, 2]]]
    assert task.continuations == [[[5], [5]]]


@pytest.mark.parametrize(
    ("row", "settings", "limit"),
    [
        ({}, {}, 20),
        ({"chain_of_thought": "so"}, {"cot_delimiter": "##"}, 34),
        ({}, {"generation_kwargs": {"max_new_tokens": 5}}, 5),
        ({"aliases": ["US"]}, {}, 3),
    ],
)
def test_the_length_limit_covers_the_aliases(tmp_path, model, row, settings, limit):
    rows = [
        {"context": "q", "answer": "a"},
        {"context": "q", "answer": "USA", "aliases": ["United States of Am."]} | row,
    ]
    path = write_rows(tmp_path / "task.jsonl", rows)
    spec = IclTask(dataset_uri=path, icl_task_type="generation_task_with_answers", **settings)
    plan = planned(model)
    tokenizer, config = plan.tokenizer, load_config(plan.job.model_spec, plan.tokenizer)
    assert prepare_task(spec, 1, tokenizer, config, "evals.it").max_new_tokens == limit


@pytest.mark.parametrize(
    ("output", "settings", "verdict"),
    [
        ("180", {}, (True, False)),
        (" The 18!", {}, (True, True)),
        ("EIGHTEEN  eggs", {}, (True, True)),
        ("EIGHTEEN eggs", {"do_normalization": False}, (False, False)),
        ("so 7, or so 18", {"cot_delimiter": "so "}, (True, True)),
        ("1", {}, (False, False)),
    ],
)
def test_a_generated_answer_has_a_lenient_and_a_strict_score(output, settings, verdict):
    task = IclTask(dataset_uri="", icl_task_type=GENERATION, **settings)
    judged = judge_output(task, {"answer": "18", "aliases": ["eighteen-eggs"]}, output)
    assert (judged["correct"], judged["exact_match"]) == verdict


def test_an_output_ends_at_its_first_stop_string(tmp_path, model):
    task = {"type": "icl", "icl_task_type": GENERATION, "generation_kwargs": {"max_new_tokens": 30}}
    task["dataset_uri"] = write_rows(tmp_path / "task.jsonl", task_rows(GENERATION, 3))
    whole = [row["output"] for row in scored(model, **task).rows]
    stop = next(char for char in whole[0][3:] if char.isascii())
    cut = scored(model, early_stopping_criteria=[stop], **task)
    assert [row["output"] for row in cut.rows] == [output.partition(stop)[0] for output in whole]


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"repetition_penalty": 5.0, "eos_token_id": list(range(40))}])
def test_generation_kwargs_give_transformers_own_output(tmp_path, model, options):
    options = options | {"max_new_tokens": 12}
    path = write_rows(tmp_path / "task.jsonl", [{"context": text, "answer": "a"} for text in ("red", "a lazy dog")])
    result = scored(model, type="icl", icl_task_type=GENERATION, dataset_uri=path, generation_kwargs=options)
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    stops = options.get("eos_token_id", [tokenizer.eos_token_id])
    for row in result.rows:
        prompt = tokenizer.encode(row["input"])
        new = stock.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        assert row["output"] == tokenizer.decode(new[:-1] if new[-1] in stops else new)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": None}, "no query"),
        ({"gold": 3}, "from 0 to 2"),
        ({"gold": -1}, "from 0 to 2"),
        ({"gold": True}, "from 0 to 2"),
        ({"gold": "B"}, "from 0 to 2"),
        ({"choices": "a, b"}, "must be a list"),
        ({"choices": ["a", None]}, "must be text"),
        ({"choices": ["a", ""]}, "0 tokens"),
        ({"choices": ["a", "b" * 5000]}, "5000 tokens"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, model, change, message):
    rows = task_rows("multiple_choice")
    rows[4] |= change
    task = {"type": "icl", "dataset_uri": write_rows(tmp_path / "task.jsonl", rows), "icl_task_type": "multiple_choice"}
    with pytest.raises(InputError, match=rf"task\.jsonl:5: .*{message}"):
        check_evals(planned(model, evals={"it": task}))


def test_a_gate_on_a_metric_that_will_not_exist_is_refused(tmp_path, model):
    path = write_rows(tmp_path / "task.jsonl", task_rows("schema"))
    evals = {"it": {"type": "icl", "dataset_uri": path, "icl_task_type": "schema"}}
    exports = {"small": {"format": "int8", "max_drop": {"metric": "it/accuracy", "relative": 0}}}
    with pytest.raises(InputError, match="Name one of it/0-shot/accuracy") as caught:
        check_evals(planned(model, evals=evals, exports=exports))
    assert caught.value.key == "exports.small.max_drop.metric"


def test_the_hash_follows_the_rows_and_not_their_path(tmp_path, model):
    def digest(name, rows):
        task = {"type": "icl", "dataset_uri": write_rows(tmp_path / name, rows), "icl_task_type": "schema"}
        return check_evals(planned(model, evals={"it": task}))[0]["it"]

    rows = task_rows("schema")
    assert digest("a.jsonl", rows) == digest("b.jsonl", rows) != digest("a.jsonl", rows[1:])
