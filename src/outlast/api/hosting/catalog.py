"""The models that one server has: loading them into engines, and replacing those whose runs have moved on."""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import NamedTuple

from transformers import PreTrainedModel

from outlast.api.display import Display
from outlast.api.hosting.hosted_runs import HostedRun
from outlast.api.models.loaded_model import LoadedModel, ModelChoice, with_step_resolved
from outlast.api.predictions.answerer import longest_reply
from outlast.api.predictions.labeller import Labeller, classifier_of
from outlast.api.process_state import kernels_of_a_worker
from outlast.data.prompting.shared_form import prompt_form
from outlast.errors import OutlastError
from outlast.exports.decoding import scored_decoding, scored_schema
from outlast.hosting.engine_thread import EngineThread
from outlast.hosting.served_model import JobRules, Labels, ServedModel
from outlast.inference.engine import Engine, EngineSettings
from outlast.inference.engines import default_batch_bytes, make_engine
from outlast.inference.responses import Response
from outlast.inference.sampler import CompletionRequest, context_limit
from outlast.inference.sampling import GREEDY, Sampling
from outlast.kernels.backends import decoder_class_for
from outlast.models.loading.shared_base import SharedBases
from outlast.training.objectives import data_spec

log = logging.getLogger("outlast")
POLL_SECONDS = 5.0
_LEAST_DEFAULT_TOKENS = 1024
"""OpenAI's clients often name no limit, and do not expect an answer to be cut."""


class _Loaded(NamedTuple):
    name: str
    model: LoadedModel
    rules: JobRules


class Catalog:
    """Keeps `models` up to date from `load` until `close`. Models of one shape share an engine, and so its cache."""

    def __init__(self, display: Display) -> None:
        self.models: dict[str, ServedModel] = {}
        self._display = display
        self._thread = EngineThread(kernels_of_a_worker())
        self._bases = SharedBases()
        self._engines: dict[object, Engine] = {}
        self._engine_bytes = 0
        self._serial_numbers = count()
        self._is_closing = threading.Event()
        self._follower: threading.Thread | None = None

    def load(self, runs: Sequence[HostedRun], choice: ModelChoice, total_bytes: int | None) -> None:
        """Load every run's model, and divide `total_bytes`, or the device's usual share, among their engines."""
        choices = [_best_so_far(each) if each.is_followed else with_step_resolved(each.run, choice) for each in runs]
        # One model without adapters beside it gives the very bits of `predict`, and is a little faster.
        shares_bases = len(runs) > 1 or runs[0].is_followed
        loaded = [self._load(hosted, chosen, shares_bases) for hosted, chosen in zip(runs, choices, strict=True)]
        modules = [each.model.module for each in loaded]
        self._engine_bytes = (total_bytes or default_batch_bytes(*modules)) // len(set(map(_shape_of, modules)))
        for each in loaded:
            self._serve(each)
        steps = {hosted: chosen.step for hosted, chosen in zip(runs, choices, strict=True) if hosted.is_followed}
        if steps:
            self._follower = threading.Thread(target=self._follow, args=(steps,), name="outlast follower", daemon=True)
            self._follower.start()

    def close(self) -> None:
        self._is_closing.set()
        if self._follower:
            self._follower.join()
        self._thread.stop()
        self.models.clear()
        self._engines.clear()
        self._bases = SharedBases()

    def _load(self, hosted: HostedRun, choice: ModelChoice, shares_bases: bool) -> _Loaded:
        with ExitStack() as stack:
            model = LoadedModel(hosted.run, choice, stack, self._bases if shares_bases else None)
            job = model.job
            decoding = scored_decoding(job)
            stored = classifier_of(hosted.run, model, self._display)
            rules = JobRules(
                form=prompt_form(data_spec(job), model.tokenizer) if model.is_chat_model else None,
                sampling=Sampling(decoding.temperature, decoding.top_p, decoding.top_k or None) if decoding else GREEDY,
                max_new_tokens=max(longest_reply(job), _LEAST_DEFAULT_TOKENS),
                schema=scored_schema(job),
                labels=_labels_of(Labeller(model, stored, None)) if stored else None,
            )
            model.module.eval()  # The weights are loaded here, while their files are still there.
        return _Loaded(hosted.name, model, rules)

    def _serve(self, loaded: _Loaded) -> None:
        """Put a model into its engine, and then in the place of any earlier model of its name."""
        module = loaded.model.module
        adapter = f"{loaded.name} {next(self._serial_numbers)}"
        engine = self._thread.call(partial(self._add_to_engine, adapter, module)).result()
        fingerprint = loaded.model.label.replace(" ", "-")
        vocab_size = module.config.get_text_config().vocab_size
        context = context_limit(module.config)
        tokenizer = loaded.model.tokenizer
        served = ServedModel(
            loaded.name, fingerprint, tokenizer, vocab_size, context, loaded.rules, self._thread, engine, adapter
        )
        # Each request holds its model, so the weights go when the last request for them has ended.
        weakref.finalize(served, self._thread.call, partial(engine.remove_model, adapter)).atexit = False
        is_first = loaded.name not in self.models
        self.models[loaded.name] = served
        if is_first and engine.context_limit < context:
            limits = f"{engine.context_limit:,} of the model's {context:,} tokens"
            self._display.note(f"{loaded.name}: a request may have {limits}. For more, raise --cache-gb.")
        if is_first:
            self._thread.call(partial(_warm_up, served)).result()

    def _add_to_engine(self, adapter: str, module: PreTrainedModel) -> Engine:
        shape = _shape_of(module)
        if shape not in self._engines:
            self._engines[shape] = make_engine(module, EngineSettings("auto", module.dtype, self._engine_bytes))
        self._engines[shape].add_model(adapter, module)
        return self._engines[shape]

    def _follow(self, steps: dict[HostedRun, int | None]) -> None:
        """Serve each followed run's new best checkpoint. Until that has been loaded, the one before answers."""
        last_failure = ""
        while not self._is_closing.wait(POLL_SECONDS):
            for hosted, step in steps.items():
                try:
                    choice = _best_so_far(hosted)
                    if choice.step != step:
                        self._serve(self._load(hosted, choice, shares_bases=True))
                        steps[hosted] = choice.step
                        self._display.note(f"{hosted.name} is now step {choice.step}.")
                except Exception as error:  # The checkpoint may have been retired meanwhile, or its store be away.
                    if str(error) != last_failure:
                        is_ours = isinstance(error, OutlastError | OSError)
                        log.warning("%s stays at step %s: %s", hosted.name, step, error, exc_info=not is_ours)
                    last_failure = str(error)


def _best_so_far(hosted: HostedRun) -> ModelChoice:
    """Return the run's best checkpoint or else its last, or its starting model while it has none."""
    if not hosted.run.read_state().checkpoints:
        return ModelChoice(step=0)
    return with_step_resolved(hosted.run, ModelChoice())


def _shape_of(module: PreTrainedModel) -> object:
    """Return what models must have in common to share an engine."""
    config = {key: value for key, value in module.config.to_dict().items() if key != "_name_or_path"}
    return repr(config), module.dtype, module.device, decoder_class_for(module, module.dtype, "auto")


def _labels_of(labeller: Labeller) -> Labels:
    def choose(prompt: list[int], response: Response) -> tuple[str, float]:
        (labelled,) = labeller.label([prompt], [response], Counter())
        assert labelled.label is not None
        return labelled.label, labelled.confidence

    return Labels(labeller.names, labeller.longest_tokens, labeller.max_new_tokens, choose)


def _warm_up(served: ServedModel) -> None:
    """Generate a token, so that the cache takes its memory, and any failure shows, before a client comes."""
    served.engine.add(served.reader.pending(CompletionRequest([0], 1, adapter=served.adapter)))
    while not served.engine.is_idle:
        served.engine.step()
