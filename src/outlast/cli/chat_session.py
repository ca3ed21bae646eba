"""`outlast chat`: greedy answers from a run's model, printed as they come."""

import sys
from pathlib import Path
from typing import Any

from transformers.generation.streamers import BaseStreamer

from outlast.cli.run_models import job_and_facts, model_at
from outlast.data.prompts import prompt_tokens
from outlast.errors import InputError
from outlast.models.chat_template import ChatTemplate
from outlast.models.generation import Output, context_limit, generate
from outlast.models.hardware import default_device, eval_precision
from outlast.models.loading import load_folder, load_model
from outlast.models.replies import PROMPT_END, replies_of
from outlast.models.tokenizer import load_tokenizer, opening_tokens
from outlast.runs.reader import Run
from outlast.runs.scratch import temporary_folder
from outlast.text import printable


class _Printer(BaseStreamer):
    """The answer goes to standard output, and any reasoning to standard error."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._replies = tokenizer, replies_of(ChatTemplate(tokenizer))
        self._prompt, self._start, self._tokens = tokenizer.decode(prompt[-PROMPT_END:]), len(prompt), list[int]()
        self._stops = set(tokenizer.convert_tokens_to_ids(list(self._replies.stops)))
        self.reasoning = self.answer = ""

    def put(self, value: Any) -> None:
        self._tokens += value.flatten().tolist()
        self._show(is_whole=False)

    def end(self) -> None:
        self._show(is_whole=True)
        print(flush=True)

    def _show(self, is_whole: bool) -> None:
        text = self._tokenizer.decode([token for token in self._tokens[self._start :] if token not in self._stops])
        # A character may take several tokens.
        reasoning, answer = self._replies.split(self._prompt, text if is_whole else text.rstrip("\ufffd"), is_whole)
        if not self.answer:
            end = "\n" if reasoning and (answer or is_whole) else ""
            print(printable(reasoning[len(self.reasoning) :]), end=end, file=sys.stderr, flush=True)
        print(printable(answer[len(self.answer) :]), end="", flush=True)
        self.reasoning, self.answer = max(self.reasoning, reasoning, key=len), max(self.answer, answer, key=len)


class Chat:
    def __init__(self, run: Run, step: int | None, export: str | None) -> None:
        job, facts = job_and_facts(run)
        device = default_device()
        precision = eval_precision("auto", job.train.precision, device)
        if export:
            # The export has its own template, so the file that it came from may be gone.
            spec = job.model_spec.changed(chat_template=None, system=None, template_kwargs={})
            stored = next((each["path"] for each in run.status()["exports"] if each["name"] == export), "")
            with temporary_folder() as scratch:
                folder = Path(stored) if Path(stored).is_absolute() else scratch
                if folder == scratch:
                    run.download(export, folder)
                self.tokenizer = load_tokenizer(spec.about(str(folder)))
                self.model = load_folder(spec, folder, self.tokenizer, precision, device)
            self.label = f"export {export}"
        else:
            chosen = model_at(run, step)
            self.tokenizer = load_tokenizer(chosen.job.model_spec)
            self.model = load_model(chosen.job.model_spec, self.tokenizer, chosen.weights, precision, device)
            self.label = f"step {chosen.step}"
        self.continues_text = not facts.converses
        self.messages: list[dict[str, Any]] = []

    def answer(self, text: str, max_new_tokens: int) -> Output:
        """Print the answer. Earlier turns are kept while they fit."""
        limit = context_limit(self.model.config)
        messages = [*self.messages, {"role": "user", "content": text}]
        while len(tokens := self._tokens(messages)) + max_new_tokens > limit and len(messages) > 1:
            messages = messages[2:]
        if len(tokens) >= limit:
            raise InputError(f"The prompt has {len(tokens):,} tokens, and the model takes {limit:,}. Shorten it.")
        printer = _Printer(self.tokenizer, tokens)
        settings = {"max_new_tokens": min(max_new_tokens, limit - len(tokens))}
        (output,) = generate(self.model, self.tokenizer, [tokens], settings, streamer=printer)
        self.messages = [] if self.continues_text else [*messages, {"role": "assistant", "content": printer.answer}]
        return output

    def _tokens(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self.continues_text:
            return prompt_tokens(messages, self.tokenizer)
        plain = self.tokenizer.encode(messages[-1]["content"], add_special_tokens=False)
        return opening_tokens(self.tokenizer) + plain or [self.tokenizer.eos_token_id]
