"""A step's examples, and their division into ranks and micro-batches."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from outlast.data.tokenize.examples import AnyExamples, Example
from outlast.models.sample import Sample


@dataclass(frozen=True)
class Batch:
    """A step's examples, or a micro-batch of them. An example is one or more samples that are never split up."""

    examples: list[Example]
    indices: list[int]
    """The index of each example in its data set."""
    is_filler: bool = False
    """Whether this micro-batch only keeps a rank in step with the others, and adds nothing to the loss."""
    weight: int | None = None
    """What a step's summed loss is divided by, if that includes samples that were left out for having no gradient."""

    @classmethod
    def of(cls, source: AnyExamples, indices: Sequence[int]) -> "Batch":
        """Return the batch of the examples at these indices of `source`."""
        return cls([source[index] for index in indices], list(indices))

    @property
    def samples(self) -> list[Sample]:
        """Every sample of every example, in order."""
        return [sample for example in self.examples for sample in example]

    @property
    def tokens(self) -> int:
        return sum(map(tokens_in, self.examples))


def tokens_in(example: Example) -> int:
    return sum(len(sample.tokens) for sample in example)


def split_step(step: Batch, ranks: int, max_tokens: int, *, pads: bool) -> list[list[Batch]]:
    """Divide a step's examples among the ranks, and return each rank's micro-batches.

    The longest example left goes to the rank that has the fewest tokens so far. A rank may get no micro-batch.
    `max_tokens` and `pads` are as for `micro_batches`.
    """
    loads = [0] * ranks
    examples_by_rank: list[list[Example]] = [[] for _ in range(ranks)]
    for example in sorted(step.examples, key=tokens_in, reverse=True):
        rank = loads.index(min(loads))
        loads[rank] += tokens_in(example)
        examples_by_rank[rank].append(example)

    index_by_identity = {id(example): index for example, index in zip(step.examples, step.indices, strict=True)}

    def as_batch(examples: list[Example]) -> Batch:
        return Batch(examples, [index_by_identity[id(example)] for example in examples])

    return [list(map(as_batch, micro_batches(examples, max_tokens, pads=pads))) for examples in examples_by_rank]


def micro_batches(examples: Sequence[Example], max_tokens: int, *, pads: bool) -> list[list[Example]]:
    """Return `examples` in order, in the fewest parts of at most `max_tokens`, made as even as they can be.

    An example is never split, so a longer one is a part by itself. If the forward pass `pads`, each sample counts as
    long as the longest sample of its part.
    """
    fewest = len(_fill_in_order(examples, max_tokens, pads))

    def is_enough(limit: int) -> bool:
        return len(_fill_in_order(examples, limit, pads)) <= fewest

    # The lowest limit that needs no further part gives the most even parts.
    lowest_limit = bisect_left(range(max_tokens), True, key=is_enough)
    return _fill_in_order(examples, lowest_limit, pads)


def _fill_in_order(examples: Sequence[Example], max_tokens: int, pads: bool) -> list[list[Example]]:
    """Return `examples` in parts, where a new part begins whenever the next example would exceed `max_tokens`."""
    parts: list[list[Example]] = []
    samples = tokens = longest = 0
    for example in examples:
        lengths = [len(sample.tokens) for sample in example]
        samples += len(lengths)
        tokens += sum(lengths)
        longest = max(longest, *lengths)
        size = samples * longest if pads else tokens
        if not parts or size > max_tokens:
            parts.append([])
            samples = len(lengths)
            tokens = sum(lengths)
            longest = max(lengths)
        parts[-1].append(example)
    return parts
