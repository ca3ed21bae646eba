"""Reading a label off a model's greedy answer, or finding its likeliest label where that answer is none."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.evals.labels.confidence import Evidence
from outlast.evals.labels.search import Branch, towards_likeliest_label, walk_trie
from outlast.evals.labels.trie import LabelTokens, answer_start, build_trie
from outlast.evals.likelihood import Tokens
from outlast.grading.matches.labels import normalize_label
from outlast.inference.responses import Response
from outlast.inference.sampler import context_limit
from outlast.models.chat.template import ChatTemplate
from outlast.storage.records import Json


class StoredClassifier(TypedDict):
    """What an eval stores about one model, from which `predict` labels rows as the eval did."""

    tokens: LabelTokens
    calibration: Json
    """The fields of a `Calibration`."""
    max_new_tokens: int
    is_whole_task: bool
    """False if the job also trains on answers that are no labels, so that new rows may need such answers."""


class Choice(NamedTuple):
    """A model's label for one row."""

    label: str
    evidence: Evidence
    is_greedy: bool
    """Whether the model's greedy answer was this label, so that any runtime would give it."""


class Classifier:
    """Gives a model's label for each prompt. A greedy answer that is a label needs no further computing."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, backend: str, label_tokens: LabelTokens
    ) -> None:
        self._model = model
        self._backend = backend
        self._renderer = ConversationRenderer(ChatTemplate(tokenizer))
        self._opening = label_tokens["opening"]
        self._root = build_trie(label_tokens, context_limit(model.config))
        self._labels = {normalize_label(label): label for label in self._root.labels}

    def choose(self, prompts: Sequence[list[int]], responses: Sequence[Response]) -> list[Choice]:
        """Return a label for each prompt. `responses` are the greedy ones, from requests `with_log_probs`."""
        choices = {}
        contexts = {}
        for index, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            label = self._labels.get(normalize_label(response.answer))
            if label is None:
                contexts[index] = self._context(prompt, response)
            else:
                choices[index] = Choice(label, self._greedy_evidence(label, prompt, response), is_greedy=True)
        walks = walk_trie(self._model, self._backend, list(contexts.values()), self._root, towards_likeliest_label)
        for index, walk in zip(contexts, walks, strict=True):
            best = walk.best_label()
            assert best
            label = best.node.labels[0]
            others = [branch for branch in walk.branches if branch is not best]
            evidence = _evidence(label, best.log_prob, others, self._fingerprint(prompts[index], responses[index]))
            choices[index] = Choice(label, evidence, is_greedy=False)
        return [choices[index] for index in range(len(prompts))]

    def _context(self, prompt: list[int], response: Response) -> Tokens:
        """Return the tokens after which a label is due: the prompt, and the model's own reasoning if that has ended."""
        tokens = response.completion.tokens
        opening = self._opening
        if response.reasoning and response.answer.strip():
            opening = tokens[: answer_start(prompt, tokens, self._renderer)]
        room = context_limit(self._model.config) - self._root.height
        return (*prompt, *opening)[-room:]

    def _answer_start(self, prompt: list[int], response: Response) -> int:
        if not self._opening and not response.reasoning:
            return 0
        return answer_start(prompt, response.completion.tokens, self._renderer)

    def _fingerprint(self, prompt: list[int], response: Response) -> list[float]:
        """Return the fingerprint of the model's state as it began its answer."""
        distributions = response.completion.distributions
        return distributions[self._answer_start(prompt, response)].fingerprint if distributions else []

    def _greedy_evidence(self, label: str, prompt: list[int], response: Response) -> Evidence:
        """Weigh a greedy label against the branches of the trie that its tokens passed by."""
        completion = response.completion
        start = self._answer_start(prompt, response)
        passed_by = []
        node = self._root
        for position in range(start, len(completion.tokens)):
            token = completion.tokens[position]
            so_far = sum(completion.log_probs[start:position])
            for other, log_prob in completion.distributions[position].top_log_probs.items():
                if other != token and other in node.children:
                    passed_by.append(Branch(so_far + log_prob, node.children[other]))
            if token not in node.children:  # The model spells the label otherwise than the rows do.
                break
            node = node.children[token]
        return _evidence(label, sum(completion.log_probs[start:]), passed_by, self._fingerprint(prompt, response))


def _evidence(label: str, log_prob: float, other_branches: list[Branch], fingerprint: list[float]) -> Evidence:
    """Return the evidence for a label. A branch that leads only to other spellings of the label counts for it."""
    own = [branch.log_prob for branch in other_branches if branch.node.labels == [label]]
    rivals = [branch.log_prob for branch in other_branches if branch.node.labels != [label]]
    return Evidence.of([log_prob, *own], rivals).seen_as(label, fingerprint)
