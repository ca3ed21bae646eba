"""Our decoder against transformers' own generation, and what a sample's numbers depend on."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.models import tiny_model
from support.samplers import lively, prompts
from transformers import AutoModelForCausalLM, Cache, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from outlast.devices.cpu import Cpu
from outlast.inference import next_tokens
from outlast.inference.batch_memory import GenerationCosts
from outlast.inference.local import make_sampler
from outlast.inference.responses import TextSampler
from outlast.inference.sampler import CompletionRequest, StopReason
from outlast.inference.sampling import GREEDY, Sampling, sample_tokens
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.families import FAMILIES

TOKENIZER = bytes_tokenizer()
OWN = {
    "mistral": {"sliding_window": 9, "head_dim": 86},
    "phi3": {"partial_rotary_factor": 0.5},
    "llama": {"head_dim": 64, "attention_bias": True},
}


def complete(model, asked, limit, sampling=GREEDY, with_log_probs=False, **options):
    """Each prompt's seed is its index."""
    requests = [
        CompletionRequest(prompt, limit, sampling, (index,), with_log_probs=with_log_probs)
        for index, prompt in enumerate(asked)
    ]
    return make_sampler(model, TOKENIZER, **options).complete(requests)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return lively(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return lively(tmp_path_factory.mktemp("qwen3"), "qwen3")


both_loops = pytest.mark.parametrize("backend", ["auto", "plain"], ids=["decoder", "transformers"])


def test_a_special_token_that_is_no_turn_marker_stays_in_the_answer(tmp_path):
    tokenizer = bytes_tokenizer()
    tokenizer.add_tokens(["<|keep|>", "<|start|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}<|start|>{{ m.content }}{{ eos_token }}{% endfor %}"
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, vocab_size=259))
    said = [*tokenizer.encode("<|keep|><|start|>"), *b"<|start|>", tokenizer.eos_token_id]
    # A longer bias wins, so the model can only go on with `said`.
    forced = [[[1, *said[:count]], 1000.0 * count] for count in range(1, len(said) + 1)]
    sampler = make_sampler(model, tokenizer, generation_options={"sequence_bias": forced})
    (response,) = TextSampler(sampler, tokenizer).respond([CompletionRequest([1, 1], 20)])
    assert response.completion.tokens == said
    assert response.text == response.answer == "<|keep|><|start|>"


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if family.fuses])
@pytest.mark.parametrize("lora", [None, {}, {"use_dora": True}], ids=["whole", "lora", "dora"])
def test_greedy_answers_are_transformers(tmp_path, model_type, lora, passes, monkeypatch):
    if lora and FAMILIES[model_type].has_experts:
        lora = {"use_dora": True, "target_modules": ["q_proj", "v_proj"]}  # peft has no DoRA for experts
    monkeypatch.setattr(Cpu, "prefill_tokens", 25)
    model, asked = lively(tmp_path, model_type, **OWN.get(model_type, {})), prompts(6)
    if lora is not None:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(init_lora_weights=False, **{"target_modules": "all-linear"} | lora))
    ours = complete(model, asked, 20, batch_size=4)
    assert [it.tokens for it in complete(model, asked, 20, batch_size=1)] == [it.tokens for it in ours]
    alone = (
        model.generate(torch.tensor([each]), max_new_tokens=20, do_sample=False, pad_token_id=256) for each in asked
    )
    assert passes and [each.tokens for each in ours] == [
        it[0, len(p) :].tolist() for it, p in zip(alone, asked, strict=True)
    ]


def test_a_common_beginning_is_computed_once_and_a_finished_row_gives_its_place(qwen3, passes):
    asked = [[*b"You help with sums. ", n] for n in range(3) for _ in range(8)]
    outputs = complete(qwen3, asked, 60, Sampling(1), batch_size=4)
    lengths = [len(each.tokens) for each in outputs]
    assert len(set(lengths)) > 5 and sum(passes) == 20 + sum(lengths)
    assert len(passes) < sum(max(lengths[at : at + 4]) for at in range(0, 24, 4))


@both_loops
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1), Sampling(0.7, 0.9, 20)])
def test_log_probabilities_are_those_of_the_models_own_forward_pass(llama, backend, sampling, passes):
    asked = prompts(4)
    completions = complete(llama, asked, 12, sampling, with_log_probs=True, backend=backend)
    assert bool(complete(llama, asked, 2, sampling, backend=backend)[0].log_probs) == (sampling != GREEDY)
    assert bool(passes) == (backend == "auto")
    for prompt, completion in zip(asked, completions, strict=True):
        with torch.no_grad():
            logits = llama(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        log_probs = (logits / (sampling.temperature or 1)).log_softmax(1)
        expected = log_probs[range(len(logits)), completion.tokens].tolist()
        assert completion.log_probs == pytest.approx(expected, abs=1e-3)


@both_loops
def test_each_request_of_a_call_has_its_own_limit_sampling_and_stops(llama, backend):
    sampler = make_sampler(llama, TOKENIZER, backend=backend)
    prompt = list(b"You help. ")
    endless = CompletionRequest(prompt, 40, stop_tokens=())
    sampled = CompletionRequest(prompt, 40, Sampling(1), (3,), stop_tokens=())
    (free,) = sampler.complete([endless])
    letter = next(token for token in free.tokens[2:] if chr(token).isascii())
    end = free.tokens.index(letter) + 1
    requests = [
        replace(endless, max_new_tokens=3),
        sampled,
        replace(endless, stop_tokens=(letter,)),
        replace(endless, stop_strings=(chr(letter),)),
        endless,
    ]
    streamed = [[] for _ in requests]
    completions = sampler.complete(requests, lambda index, token: streamed[index].append(token))
    assert [(it.tokens, it.stop_reason) for it in completions] == [
        (free.tokens[:3], StopReason.LENGTH),
        (sampler.complete([sampled])[0].tokens, StopReason.LENGTH),
        (free.tokens[:end], StopReason.STOP_TOKEN),
        (free.tokens[:end], StopReason.STOP_STRING),
        (free.tokens, StopReason.LENGTH),
    ]
    assert completions[1].tokens != free.tokens and len(free.tokens) == 40
    assert streamed == [it.tokens for it in completions]


def test_a_request_that_could_not_be_repeated_or_could_not_end_is_refused():
    with pytest.raises(ValueError, match="needs a seed"):
        CompletionRequest([1], 5, Sampling(1))
    with pytest.raises(ValueError, match="at least 1"):
        CompletionRequest([1], 0)


def test_a_sample_depends_on_its_seed_and_not_on_its_company_or_the_decoder(llama):
    asked = prompts(70)

    def sampled(rows, batch_size=None, **options):
        requests = [CompletionRequest(asked[row], 12, Sampling(0.8, 0.9, 50), (1, 2, row, 0)) for row in rows]
        return make_sampler(llama, TOKENIZER, batch_size=batch_size, **options).complete(requests)

    together = sampled(range(len(asked)))
    assert together[0].tokens != together[70].tokens and asked[0] == asked[70]
    assert sampled([5, 0], 1) == [together[5], together[0]], "to the last bit of the entropy"
    assert [each.tokens for each in sampled(range(9), backend="plain")] == [each.tokens for each in together[:9]]
    assert sampled(range(len(asked)), batch_bytes=1) == together


@pytest.fixture
def scarce(monkeypatch):
    """Memory runs out when more than 3 sequences have a second token chosen at once. It lists the batches' sizes."""
    sizes = []

    def failing(choose):
        def call(logits, *others):
            sizes.append(len(logits))
            if len(logits) > 3 and sizes[-2:] == [len(logits)] * 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return choose(logits, *others)

        return call

    def begin():
        monkeypatch.setattr(next_tokens, "sample_tokens", failing(sample_tokens))
        return sizes

    return begin


@both_loops
def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same_answers(llama, backend, scarce, caplog):
    expected = complete(llama, prompts(9), 12, Sampling(1), backend=backend)
    sizes = scarce()
    found = complete(llama, prompts(9), 12, Sampling(1), backend=backend)
    assert [(it.tokens, it.stop_reason) for it in found] == [(it.tokens, it.stop_reason) for it in expected]
    assert [it.entropy for it in found] == pytest.approx([it.entropy for it in expected], abs=1e-3)
    assert [len(it.log_probs) for it in found] == [len(it.tokens) for it in found]
    assert max(sizes) == 12 and "6 sequences at once ran out of memory. Going on with 3." in caplog.text


def test_what_halving_cannot_mend_is_raised(llama, scarce, monkeypatch):
    sampler = make_sampler(llama, TOKENIZER, backend="plain")
    requests = [CompletionRequest([1, n], 5, Sampling(1), (n,), stop_tokens=()) for n in range(8)]
    scarce()
    with pytest.raises(torch.OutOfMemoryError):  # The listener would be told the first tokens twice.
        sampler.complete(requests, lambda *_: None)
    for error, last_limit in ((ValueError(), None), (MemoryError(), 1)):
        monkeypatch.setattr(next_tokens, "sample_tokens", Mock(side_effect=error))
        with pytest.raises(type(error)):
            sampler.complete(requests)
        assert sampler.max_batch_size == last_limit


def test_a_padded_batch_has_as_many_sequences_as_its_bytes_hold(llama, monkeypatch):
    shapes, generate = [], llama.generate
    monkeypatch.setattr(llama, "generate", lambda ids, **options: shapes.append(ids.shape) or generate(ids, **options))
    room = 3 * GenerationCosts.of(llama.config, 4).sequence_bytes(100, 2)
    complete(llama, [[1] * 100] * 6 + [[1] * 10] * 12, 2, backend="plain", batch_bytes=room)
    assert shapes == [(3, 100), (3, 100), (12, 10)]


def test_the_cache_is_counted_as_transformers_holds_it(qwen3):
    output = qwen3.generate(torch.ones(1, 9, dtype=torch.long), max_new_tokens=1, return_dict_in_generate=True)
    (cache,) = (value for value in output.values() if isinstance(value, Cache))
    layers = [layer.keys.nbytes + layer.values.nbytes for layer in cache.layers]
    assert 9 * GenerationCosts.of(qwen3.config, 4).cache_per_token == sum(layers) + layers[0]


@pytest.mark.parametrize("sampling", [Sampling(1), Sampling(1, top_p=0.9), Sampling(1, top_k=2)])
def test_no_random_number_draws_an_impossible_token(sampling):
    logits = torch.tensor([[-torch.inf, 1, -torch.inf, 0, -torch.inf]]).expand(2, -1)
    assert [it.token for it in sample_tokens(logits, sampling, [0, np.nextafter(1, 0)]).read()] == [1, 3]
    (lost,) = sample_tokens(torch.full((1, 5), torch.nan), sampling, [0.5]).read()
    assert 0 <= lost.token < 5


@pytest.mark.parametrize(
    "sampling", [Sampling(1), Sampling(0.5, top_k=3), Sampling(2, top_p=0.7), Sampling(1.3, 0.8, 5)]
)
def test_tokens_are_drawn_as_often_as_transformers_would(sampling):
    logits = torch.randn(1, 9, generator=torch.Generator().manual_seed(0))
    warped = TemperatureLogitsWarper(float(sampling.temperature))(None, logits)
    entropy = torch.distributions.Categorical(logits=warped).entropy()
    warped = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 9)(None, warped))
    tokens, _, entropies, _ = zip(
        *sample_tokens(logits.expand(2000, -1), sampling, np.arange(2000) / 2000).read(), strict=True
    )
    assert np.bincount(tokens, minlength=9) / 2000 == pytest.approx(warped.softmax(1)[0].numpy(), abs=1e-3)
    assert entropies[0] == pytest.approx(float(entropy))


def test_in_bf16_the_decoder_gives_nearly_the_logits_of_fp32(qwen3):
    rough, exact = (complete(qwen3, prompts(5), 1, Sampling(1), dtype=it) for it in (torch.bfloat16, None))
    assert [each.entropy for each in rough] == pytest.approx(
        [each.entropy for each in exact], abs=0.15
    ) and rough != exact


@pytest.mark.parametrize("spread", [1, 6], ids=["wide nucleus", "narrow nucleus"])
def test_a_nucleus_in_a_large_vocabulary_is_the_one_that_a_whole_sort_finds(spread):
    logits = spread * torch.randn(40, 5000, generator=torch.Generator().manual_seed(0))
    numbers = np.arange(40) / 40
    with_impossible_token = torch.cat([logits, torch.full((40, 1), -torch.inf)], 1)
    sorted_whole = sample_tokens(with_impossible_token, Sampling(1, 0.9, top_k=5000), numbers)
    assert sample_tokens(logits, Sampling(1, 0.9), numbers).tokens.tolist() == sorted_whole.tokens.tolist()


def test_a_lowered_limit_on_sequences_does_not_lift_that_on_bytes(llama, monkeypatch):
    shapes, generate = [], llama.generate
    monkeypatch.setattr(llama, "generate", lambda ids, **options: shapes.append(ids.shape) or generate(ids, **options))
    room = 3 * GenerationCosts.of(llama.config, 4).sequence_bytes(100, 2)
    sampler = make_sampler(llama, TOKENIZER, backend="plain", batch_bytes=room)
    sampler.max_batch_size = 6
    sampler.complete([CompletionRequest(prompt, 2) for prompt in [[1] * 100] * 6 + [[1] * 10] * 12])
    assert shapes == [(3, 100), (3, 100), (6, 10), (6, 10)]
