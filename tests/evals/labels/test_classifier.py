"""The label that a model gives, and the evidence for it, against transformers' own forward pass."""

import math
import random

import pytest
import torch
from support import tokenizers
from support.evals import lively_model, words
from support.samplers import ScriptedSampler
from support.templates import encoded, tokenizer_with
from transformers import AutoModelForCausalLM, AutoTokenizer

from outlast.data.formats.conversation import Conversation
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.evals.labels.classifier import Classifier
from outlast.evals.labels.search import MAX_SEARCHED_TOKENS, towards_likeliest_label, walk_trie
from outlast.evals.labels.trie import build_trie, tokenize_labels
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest
from outlast.models.chat.template import ChatTemplate

LABELS = ["card", "card lost", "cart", "cash", "fee", "fen", "é"]
EOS = 256


def conversation(answer, prefill=""):
    turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": prefill + answer}]
    return Conversation(turns, [1], prefill=prefill)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)


def as_bytes(labels):
    return {"opening": [], "spellings": [(label, [*label.encode(), EOS]) for label in labels]}


@torch.no_grad()
def log_prob(model, context, tokens):
    logits = model(torch.tensor([[*context, *tokens]])).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()


def scripted(tokenizer, prompts, texts):
    requests = [CompletionRequest(prompt, 50) for prompt in prompts]
    return TextSampler(ScriptedSampler(tokenizer, texts), tokenizer).respond(requests)


@pytest.mark.parametrize("make", [tokenizers.qwen, tokenizers.mistral, tokenizers.phi_3, tokenizers.gemma])
@pytest.mark.parametrize(("prefill", "space"), [("", ""), ("Label:", " ")])
def test_a_label_has_the_tokens_that_training_teaches(make, prefill, space):
    tokenizer = make()
    labels = [*LABELS, "12", "the river"]
    renderer = ConversationRenderer(ChatTemplate(tokenizer))
    tokens = tokenize_labels({label: label for label in labels}, conversation(f"{space}fee", prefill), renderer)
    for label, of_label in tokens["spellings"]:
        sample = encoded(tokenizer, conversation(space + label, prefill)).examples[0][0]
        assert tokens["opening"] + of_label == sample.tokens[sample.loss_mask].tolist()
        assert "think" not in tokenizer.decode(of_label)


@pytest.mark.parametrize(("model_type", "backend"), [("qwen3", "fused"), ("qwen3", "plain"), ("gpt2", "plain")])
def test_an_answer_that_is_no_label_becomes_the_likeliest_label(tmp_path, model_type, backend):
    model, tokenizer = load(lively_model(tmp_path, model_type))
    generator = random.Random(0)
    # More rows than are walked at once, after a prefix that is longer than a pass and is shared by several trees.
    prompts = [list(("Say it. " * 34 + words(generator)).encode()) for _ in range(66 if backend == "fused" else 6)]
    labels = ["ab", "ac", "ad", "b ", "ca", "é"]
    classifier = Classifier(model, tokenizer, backend, as_bytes(labels))
    choices = classifier.choose(prompts, scripted(tokenizer, prompts, ["neither"]))
    for prompt, choice in [*zip(prompts, choices, strict=True)][-6:]:
        assert choice.label == max(labels, key=lambda label: log_prob(model, prompt, [*label.encode(), EOS]))
        assert not choice.is_greedy
    contexts = list(map(tuple, prompts))
    root = build_trie(as_bytes(labels), 4096)
    *_, walk = walk_trie(model, backend, contexts, root, towards_likeliest_label)
    for value, node in walk.branches:
        assert value == pytest.approx(log_prob(model, prompts[-1], list(node.tokens)), abs=2e-3)


def test_a_thousand_labels_cost_few_tokens(model):
    loaded, _ = load(model)
    root = build_trie(as_bytes([f"{number} of the labels" for number in range(1000)]), 4096)
    for walk in walk_trie(loaded, "fused", [(1, 2, 3), (4, 5)], root, towards_likeliest_label):
        assert walk.best_label() and walk.computed_tokens < 2 * MAX_SEARCHED_TOKENS


@pytest.mark.parametrize("backend", ["fused", "plain"])
def test_a_greedy_label_is_weighed_against_its_rivals_and_the_answers_that_are_no_label(model, backend):
    loaded, tokenizer = load(model)
    for prompt in ([97, letter] for letter in range(97, 123)):
        with torch.no_grad():
            first, second, third = loaded(torch.tensor([prompt])).logits[0, -1].topk(3).indices.tolist()
        if chr(first).isascii() and chr(first).isalnum():
            break
    # The answer is cut after one token, which is a label. The third likeliest token begins none.
    spellings = [(chr(first), [first, EOS]), ("rival", [second, 0, EOS])]
    sampler = TextSampler(make_sampler(loaded, tokenizer, backend=backend), tokenizer)
    responses = sampler.respond([CompletionRequest(prompt, 1, with_log_probs=True)])
    (choice,) = Classifier(loaded, tokenizer, backend, {"opening": [], "spellings": spellings}).choose(
        [prompt], responses
    )
    own, rival, stray = (math.exp(log_prob(loaded, prompt, [token])) for token in (first, second, third))
    assert choice.is_greedy and choice.label == chr(first) and stray > 0.01
    expected = (math.log(own / rival), math.log((1 - own - rival) / (own + rival)))
    assert choice.evidence[:2] == pytest.approx(expected, abs=1e-3)
    with torch.no_grad():
        logits = loaded(torch.tensor([prompt])).logits[0, -1, :256:4]
    assert choice.evidence.state == pytest.approx((logits - logits.mean()).tolist(), abs=0.01)


def test_the_likeliest_label_follows_the_models_own_reasoning(tmp_path):
    tokenizer = tokenizer_with("qwen3")
    tokenizer.eos_token = "<|im_end|>"
    model, _ = load(lively_model(tmp_path, vocab_size=len(tokenizer)))
    renderer = ConversationRenderer(ChatTemplate(tokenizer))
    tokens = tokenize_labels({label: label for label in "abcdefgh"}, conversation("a"), renderer)
    prompt = renderer.prompt(conversation("a"))
    thoughts = [f"<think>\n{thought}\n</think>\n\n" for thought in ("red fox", "12", "over the river", "lazy")]
    texts = [*(thought + "neither" for thought in thoughts), "<think>\nand never ends"]
    prompts = [prompt] * len(texts)
    choices = Classifier(model, tokenizer, "fused", tokens).choose(prompts, scripted(tokenizer, prompts, texts))
    for opening, choice in zip([*thoughts, "<think>\n\n</think>\n\n"], choices, strict=True):
        context = prompt + tokenizer.encode(opening, add_special_tokens=False)
        assert choice.label == max(tokens["spellings"], key=lambda it: log_prob(model, context, it[1]))[0]
    assert len({choice.evidence for choice in choices}) == len(choices)


def test_a_model_that_has_diverged_still_gives_a_label(model):
    loaded, tokenizer = load(model)
    loaded.model.norm.weight.data.fill_(math.nan)
    (choice,) = Classifier(loaded, tokenizer, "plain", as_bytes(LABELS)).choose(
        [[1]], scripted(tokenizer, [[1]], ["?"])
    )
    assert (
        choice.label in LABELS and all(map(math.isfinite, choice.evidence[:2])) and choice.evidence.stray_log_odds > 100
    )
