"""Which part of a reply is learned: after its prefill, through its stop token, and on each side of a pair."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support.templates import TOOLS, assistant, encoded, result, tokenizer_with, user

from outlast.data.formats.conversation import Conversation
from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.prompting.prompts import prompt_of
from outlast.data.readers.rows import BadRow
from outlast.data.tokenize.encoder import EncodedRow, Encoder
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import DEFAULT_TEMPLATE, JOIN_TEMPLATE

ENDLESS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)
OWN = {"default": DEFAULT_TEMPLATE, "none": JOIN_TEMPLATE, "no stop token": ENDLESS}
FAMILIES = ["smollm2", "qwen3", "qwen3_5_think", "deepseek_r1_distill", "llama3_1", "gemma3", "gptoss", "glm4moe"]


def learned_runs(row):
    edges = np.flatnonzero(np.diff(np.r_[0, row.loss_mask, 0]))
    return [row.tokens[start:end].tolist() for start, end in edges.reshape(-1, 2)]


def random_conversation(draw, markers):
    def text():
        return "".join(draw.choices(["word", " ", "\n", "é", *markers], k=draw.randint(0, 4))) + "."

    turns = [assistant(text())] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 3)):
        turns += [user(text()), assistant(text(), text() if draw.random() < 0.3 else None)]
    replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    turns += [user(text())] if draw.random() < 0.2 else []
    return Conversation(turns, sorted(draw.sample(replies, draw.randint(1, len(replies)))))


@pytest.mark.parametrize("template", [*FAMILIES, "phi3", "mistral", *OWN])
def test_every_learned_reply_ends_in_its_stop_token_and_holds_no_other(template):
    tokenizer = tokenizer_with(OWN.get(template, template))
    encoder = Encoder(tokenizer, None)
    stops = set(tokenizer.convert_tokens_to_ids(list(encoder.renderer.response_parser.stops)))
    draw = random.Random(0)
    conversations = [random_conversation(draw, sorted(encoder.renderer.markers.tokens)) for _ in range(30)]
    for conversation, found in zip(conversations, encoder.encode([(each,) for each in conversations]), strict=True):
        if not isinstance(found, EncodedRow):
            assert conversation.messages[0]["role"] == "assistant", found
            continue
        runs = [run for (row,) in found.examples for run in learned_runs(row)]
        assert len(runs) == len(conversation.learned_turns)
        assert all(run[-1] in stops and stops.isdisjoint(run[:-1]) for run in runs), conversation


def test_eos_is_learned_in_place_of_an_ending_that_is_no_token():
    tokenizer = tokenizer_with(ENDLESS)
    found = encoded(tokenizer, Conversation([user("a"), assistant("b"), user("c"), assistant("d")], [1, 3]))
    assert [tokenizer.decode(row.tokens.tolist()) for (row,) in found.examples] == [
        "user: a END\nassistant: b<|endoftext|>",
        "user: a END\nassistant: b END\nuser: c END\nassistant: d<|endoftext|>",
    ]


@pytest.mark.parametrize("template", [*FAMILIES, "default", "none"])
@pytest.mark.parametrize("prefill", ["It is ", "<think>\nLet me"])
def test_a_prefill_is_continued_alike_in_training_evals_and_rewards(template, prefill):
    tokenizer = tokenizer_with(OWN.get(template, template))
    chat = ConversationRenderer(ChatTemplate(tokenizer))
    thought = " see.\n</think>\n\n" if "<think>" in prefill else ""

    def ending_in(text):
        return Conversation([user("Sum?"), assistant(prefill + text)], [1], prefill=prefill)

    ((row,),) = encoded(tokenizer, ending_in(thought + "42")).examples
    given = row.tokens[: row.loss_mask.argmax()].tolist()
    assert tokenizer.decode(given).endswith(prefill.removeprefix("<think>\n"))
    scored = prompt_of((ending_in(thought + "42"),), chat, "")
    asked = prompt_of((replace(ending_in(""), learned_turns=[]),), chat, "")
    ((rewarded,),) = encoded(tokenizer, ending_in("ANSWER")).examples
    assert scored.tokens == asked.tokens == rewarded.tokens[: rewarded.loss_mask.argmax()].tolist() == given
    assert (scored.answer, asked.answer) == ("42", None)

    said = chat.markers.decode(row.tokens[row.loss_mask].tolist()[:-1])
    if template != "none" or not thought:  # there nothing says where the reply began
        assert chat.response_parser.split(tokenizer.decode(given), said) == ("see." if thought else "", "42")


def test_a_question_that_mentions_the_opening_tag_opens_no_reasoning():
    for template in ("smollm2", DEFAULT_TEMPLATE, JOIN_TEMPLATE):
        chat = ConversationRenderer(ChatTemplate(tokenizer_with(template)))
        prompt = chat.tokenizer.decode(chat.prompt(Conversation([user("What is <think> for?")])))
        assert chat.response_parser.split(prompt, "Reasoning.") == ("", "Reasoning.")


def calling(port):
    turns = [user("Tide?"), assistant("", ports=[port]), result(port), assistant("Done.")]
    return Conversation(turns, [1, 3], TOOLS)


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "glm4moe", "qwen3_training"])
def test_each_side_of_a_pair_learns_all_its_replies_after_the_sides_part(template):
    tokenizer = tokenizer_with(template)
    direct = Conversation([user("Tide?"), assistant("No idea.")], [1], TOOLS)
    ((chosen, rejected),) = encoded(tokenizer, calling("Hull"), direct).examples
    call, answer = map(tokenizer.decode, learned_runs(chosen))
    assert "Hull" in call and "Done." in answer and "RESULT" not in call + answer
    assert rejected.loss_mask.argmax() == chosen.loss_mask.argmax()


def test_a_side_that_no_single_sequence_holds_is_refused():
    tokenizer = tokenizer_with("qwen3")
    direct = Conversation([user("Tide?"), assistant("No idea.")], [1], TOOLS)
    for rejected in (calling("Cork"), direct):
        found = encoded(tokenizer, calling("Hull"), rejected)
        assert type(found) is BadRow and "end both sides at the first reply in which they differ" in str(found)


def test_a_pair_whose_sides_are_the_same_tokens_is_left_out():
    sides = [Conversation([user("a"), assistant(text)], [1]) for text in ("b", " b\n")]
    assert encoded(tokenizer_with("llama3"), *sides) == EncodedRow([], {"same_sides"})


def test_tool_definitions_that_the_model_would_never_see_are_refused():
    tokenizer = tokenizer_with("smollm2")
    turns = [user("When is the tide?"), assistant("b")]
    assert isinstance(encoded(tokenizer, Conversation(turns, [1], TOOLS)), DroppedByTemplate)
    with pytest.raises(DroppedByTemplate, match="drops tool definitions"):
        prompt_of((Conversation(turns[:1], [], TOOLS),), ConversationRenderer(ChatTemplate(tokenizer)), "")
    described = [{"role": "system", "content": "You can call tide(port)."}, *turns]
    assert isinstance(encoded(tokenizer, Conversation(described, [2], TOOLS)), EncodedRow)


def test_a_reply_of_which_the_template_leaves_nothing_is_refused():
    found = encoded(tokenizer_with("smollm2"), Conversation([user("a"), assistant("", "Hmm.")], [1]))
    assert "has only reasoning" in str(found)
