"""A step's examples, and their division into ranks and micro-batches."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from outlast.data.tokenize.examples import AnyExamples, Example
from outlast.models.sample import Sample


@dataclass(frozen=True)
class Batch:
    """A step's examples, or a micro-batch of them."""

    examples: list[Example]
    indices: list[int]
    """Of the examples, in their data set."""
    counts: bool = True
    """False for a filler, which only keeps a rank in step with the others."""
    weight: int | None = None
    """Of a whole step, where that is more than its examples': some were left out for having no gradient."""

    @classmethod
    def of(cls, source: AnyExamples, indices: Sequence[int]) -> "Batch":
        return cls([source[index] for index in indices], list(indices))

    @property
    def first_rows(self) -> list[Sample]:
        """Of a pair, the chosen side."""
        return [example[0] for example in self.examples]

    @property
    def tokens(self) -> int:
        return sum(map(tokens_in, self.examples))


def tokens_in(example: Example) -> int:
    return sum(len(row.tokens) for row in example)


def split_step(step: Batch, ranks: int, tokens: int, kernels: str) -> list[list[Batch]]:
    """Each rank's micro-batches. The longest example left goes to the rank that has the fewest tokens."""
    loads, shares = [0] * ranks, [list[Example]() for _ in range(ranks)]
    for example in sorted(step.examples, key=tokens_in, reverse=True):
        rank = loads.index(min(loads))
        loads[rank] += tokens_in(example)
        shares[rank].append(example)
    index = dict(zip(map(id, step.examples), step.indices, strict=True))
    parts = (micro_batches(share, tokens, kernels) if share else [] for share in shares)
    return [[Batch(batch, [index[id(example)] for example in batch]) for batch in part] for part in parts]


def micro_batches(
    examples: Sequence[Example], tokens: int, kernels: str = "", *, pads: bool = False
) -> list[list[Example]]:
    """`examples` in order, in the fewest parts of at most `tokens`, made as even as can be. None is ever split."""

    def split(limit: int) -> list[list[Example]]:
        parts: list[list[Example]] = []
        count = total = longest = 0
        for example in examples:
            lengths = [len(row.tokens) for row in example]
            count, total, longest = count + len(lengths), total + sum(lengths), max(longest, *lengths)
            if not parts or (count * longest if pads or kernels == "plain" else total) > limit:
                parts.append([])
                count, total, longest = len(lengths), sum(lengths), max(lengths)
            parts[-1].append(example)
        return parts

    fewest = len(split(tokens))
    return split(bisect_left(range(tokens), True, key=lambda limit: len(split(limit)) <= fewest))
