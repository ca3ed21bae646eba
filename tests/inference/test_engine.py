"""Requests that join and leave an engine at any token, in a cache that may be too small for them all."""

import random
from dataclasses import replace

import pytest
import torch
from support.families import save_shallow, stock_model
from support.samplers import lively, prompts

from outlast.devices.cpu import Cpu
from outlast.inference.continuous_batching import ContinuousEngine
from outlast.inference.engine import EngineSettings
from outlast.inference.engines import make_engine
from outlast.inference.local import make_sampler
from outlast.inference.responses import ResponseReader
from outlast.inference.sampler import CompletionRequest
from outlast.inference.sampling import GREEDY, Penalties, Sampling
from outlast.kernels.backends import decoder_for
from outlast.kernels.decoding import KvCache
from outlast.kernels.paged import PagedDecoder
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.families import FAMILIES, WITH_TOWERS

TOKENIZER = bytes_tokenizer()
READER = ResponseReader(TOKENIZER)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: lively(tmp_path_factory.mktemp("llama"), "llama", seed=seed) for seed, name in enumerate(["", "b"])}


def engine_of(models, slots, batch_size=8, prefill_tokens=16):
    def make_decoder(model):
        return decoder_for(model, torch.float32, "auto")

    engine = ContinuousEngine(make_decoder, KvCache(slots), 4096, batch_size, prefill_tokens)
    for name, model in models.items():
        engine.add_model(name, model)
    return engine


def run(engine, *requests):
    pending = [READER.pending(request) for request in requests]
    for completion in pending:
        engine.add(completion)
    while not engine.is_idle:
        engine.step()
    return [completion.result() for completion in pending]


@pytest.mark.parametrize("slots", [150, 400, 5000])
def test_an_answer_is_the_same_to_the_bit_whoever_joins_or_leaves_and_however_small_the_cache(models, slots):
    rng = random.Random(slots)
    requests = [
        CompletionRequest(
            prompt,
            rng.randint(1, 95),
            rng.choice([GREEDY, Sampling(1), Sampling(0.7, 0.9)]),
            (index,),
            stop_tokens=(),
            alternatives=rng.choice([None, 2]),
            scores_prompt=rng.random() < 0.3,
            adapter=rng.choice(list(models)),
        )
        for index, prompt in enumerate(prompts(25))
    ]
    engine = engine_of(models, slots)
    pending = [READER.pending(request) for request in requests]
    arriving = list(pending)
    cancelled = []
    while arriving or not engine.is_idle:
        if arriving and rng.random() < 0.3:
            engine.add(arriving.pop())
            if len(arriving) % 3 == 0:
                cancelled.append(pending[len(arriving)])
        if cancelled and rng.random() < 0.5:
            cancelled[-1].cancel()
        engine.step()
    for request, completion in zip(requests, pending, strict=True):
        (alone,) = run(engine_of(models, 200, prefill_tokens=200), request)
        if completion in cancelled:
            assert completion.tokens == alone.tokens[: len(completion.tokens)]
        else:
            assert completion.result() == alone
    assert any(len(completion.tokens) < completion.request.max_new_tokens for completion in cancelled)
    (filling,) = run(engine, CompletionRequest([1] * (min(slots, 1000) - 2), 2, stop_tokens=()))
    assert len(filling.tokens) == 2, "every slot has been given back"


def test_a_request_goes_on_when_the_one_whose_prompt_it_shares_leaves_half_way(models):
    first, second = (CompletionRequest([*range(60), last], 5) for last in (1, 2))
    engine = engine_of(models, 300)
    leaving, staying = READER.pending(first), READER.pending(second)
    engine.add(leaving)
    engine.add(staying)
    engine.step()
    leaving.cancel()
    run(engine)
    assert not leaving.tokens and [staying.result()] == run(engine_of(models, 300), second)


def test_a_next_turn_computes_only_what_is_new(models, passes):
    sampler = make_sampler(models[""], TOKENIZER, keeps_cache=True)
    question = CompletionRequest(list(range(50)), 10, stop_tokens=())
    (answer,) = sampler.complete([question])
    passes.clear()
    follow_up = replace(question, prompt=[*question.prompt, *answer.tokens, 1, 2, 3])
    second = sampler.complete([follow_up])
    assert passes[0] == 4 and second == make_sampler(models[""], TOKENIZER).complete([follow_up])


def test_the_cache_stays_within_its_bytes_and_refuses_what_could_never_fit(models):
    engine = make_engine(models[""], EngineSettings("auto", torch.float32, batch_bytes=400_000))
    engine.add_model("", models[""])
    run(engine, CompletionRequest([1], 1))
    held = sum(part.nbytes for layer in engine._cache._layers.values() for part in layer)
    assert 50_000 < held < 400_000 and engine.context_limit < 4096
    with pytest.raises(ValueError, match="more than the cache's"):
        engine.add(READER.pending(CompletionRequest([1], engine.context_limit)))


@pytest.mark.parametrize("backend", ["auto", "plain"])
def test_scores_are_the_models_own_whatever_the_sampling_and_the_penalties(models, backend):
    model = models[""]
    prompt = random.Random(0).choices(range(256), k=300)
    options = {"penalties": Penalties(presence=100, bias=((7, 50.0),)), "alternatives": 3, "scores_prompt": True}
    request = CompletionRequest(prompt, 9, Sampling(0.5), (0,), (), **options)
    completion, _ = make_sampler(model, TOKENIZER, backend=backend).complete([request, CompletionRequest(prompt, 9)])
    assert completion.tokens[0] == 7 and len(set(completion.tokens)) == 9
    tokens = prompt + completion.tokens
    expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    scores = completion.prompt_scores + completion.scores
    assert [score.token for score in scores] == tokens[1:]
    assert [score.log_prob for score in scores] == pytest.approx(expected[range(308), tokens[1:]].tolist(), abs=2e-3)
    assert [list(score.alternatives) for score in scores[-20:]] == expected[-20:].topk(3).indices.tolist()


@pytest.mark.parametrize(
    "model_type", [name for name, family in (FAMILIES | WITH_TOWERS).items() if not family.recurrent_layer]
)
def test_the_paged_decoder_gives_each_familys_own_log_probabilities(tmp_path, model_type, monkeypatch):
    monkeypatch.setattr(Cpu, "prefill_tokens", 25)
    monkeypatch.setattr("outlast.inference.engines.decoder_class_for", lambda *_: PagedDecoder)
    has_window = model_type in ("gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "mistral")
    model = stock_model(save_shallow(tmp_path, model_type, **{"sliding_window": 9} if has_window else {}))
    for weight in model.parameters():
        weight.data *= 3 if weight.ndim > 1 else 1  # so that attention matters
    asked = [*prompts(3), list(range(140))]
    requests = [CompletionRequest(prompt, 4, stop_tokens=(), alternatives=0) for prompt in asked]
    for prompt, completion in zip(asked, make_sampler(model, TOKENIZER).complete(requests), strict=True):
        logits = model(input_ids=torch.tensor([prompt + completion.tokens]), use_cache=False).logits[0, -5:-1]
        expected = logits.log_softmax(1)[range(4), completion.tokens].tolist()
        assert [score.log_prob for score in completion.scores] == pytest.approx(expected, abs=1e-4)
