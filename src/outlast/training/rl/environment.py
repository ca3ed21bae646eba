"""Having the model answer a training row's prompt, and rewarding the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from outlast.data.prompting.prompts import Prompt, TrainingPrompts
from outlast.data.sampling.training_data import TrainingData
from outlast.errors import InputError
from outlast.grading.rewards import Rewards
from outlast.inference.responses import Response, TextSampler
from outlast.inference.sampler import CompletionRequest, Sampler
from outlast.inference.sampling import Sampling
from outlast.job.settings.training import RolloutSettings

REWARDS_KEY = "train.rewards"


@dataclass(frozen=True)
class Rollout:
    """One answer that the model gave to a prompt, with its rewards. Its fields are JSON, to travel between ranks."""

    tokens: list[int]
    """The generated tokens, without the prompt."""
    finished: bool
    """Whether the model ended the answer itself, before `max_new_tokens`."""
    rewards: dict[str, float]
    """The weighted sum as `reward`, and each reward by itself, under the names of their metrics."""
    answer: str = ""
    reasoning: str = ""
    entropy: float = 0.0
    """The entropies of the distributions that the tokens were sampled from, summed."""

    @property
    def reward(self) -> float:
        return self.rewards["reward"]


class Environment:
    """The training rows as prompts that each get one answer, and the job's rewards for those answers."""

    def __init__(self, settings: RolloutSettings, data: TrainingData, tokenizer: PreTrainedTokenizerBase) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._row_count = len(data.train)
        self._prompts = TrainingPrompts(data, tokenizer)
        self._rewards = Rewards(settings.rewards, REWARDS_KEY)

    def prompt(self, index: int) -> Prompt:
        """Return the prompt of the training example with that index."""
        return self._prompts[index]

    def check(self) -> None:
        """Raise InputError if a reward cannot be computed for some row."""
        self._rewards.check(self.prompt(index) for index in range(self._row_count))

    def generate(
        self, sampler: Sampler, prompts: Sequence[Prompt], seeds: Sequence[tuple[int, ...]]
    ) -> list[list[Response]]:
        """Return `train.generations` answers to each prompt. They follow from the weights and the prompt's seed."""
        settings = self._settings
        sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
        requests = [
            CompletionRequest(prompt.tokens, settings.max_new_tokens, sampling, seed=(*seed, number))
            for prompt, seed in zip(prompts, seeds, strict=True)
            for number in range(settings.generations)
        ]
        responses = TextSampler(sampler, self._tokenizer).respond(requests)
        return [
            responses[start : start + settings.generations] for start in range(0, len(responses), settings.generations)
        ]

    def score(self, prompt: Prompt, response: Response) -> Rollout:
        """Return an answer to `prompt` with its rewards."""
        return Rollout(
            tokens=response.completion.tokens,
            finished=response.finished,
            rewards=self._rewards(response.answer, response.reasoning, prompt),
            answer=response.answer,
            reasoning=response.reasoning,
            entropy=response.completion.entropy,
        )


def require_prompts(data: TrainingData) -> None:
    """Raise InputError if the training rows are running text, which has no prompts to answer."""
    if data.kind == "text":
        raise InputError("rewards need rows with a prompt. Name it, as in data.columns: {prompt: text}.", REWARDS_KEY)
