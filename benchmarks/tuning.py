"""A peer's settings, and the search for its fastest ones.

The search runs a few steps in a new process for each value of one setting, keeps the fastest, and goes on to the next
setting. It prints every trial, and then the flag that skips it. In that flag `key=value` fixes a setting, `key=a/b`
searches among those values, starting from the first, and a setting that is left out is searched in full.

- batch: rows in a forward pass. A step's rows are sorted by length, to pad less. `4flat` joins them with no padding,
  which is TRL's packing without its change to which rows make a step.
- allocator: glibc keeps freed blocks of `any` size or only `small` ones, as outlast has it do, or is left `stock`.
- spin: OpenMP's idle threads spin for a `short` time, as outlast's do, or for the `stock` time.
- experts: transformers runs a mixture's by `grouped_mm`, or in an `eager` loop. It is searched only for a mixture.
- compile: `no`, or `torch.compile` on each of the `layers` and the loss, or on the whole `model`. The time spent
  compiling is never counted, nor is the memory of the compiler's processes.

Every peer also gets fused AdamW, no activation checkpointing, no fp32 copies of LoRA's inputs under autocast, and a
garbage collector that is off during imports and passes over what they made.
"""

import argparse
import sys
from collections.abc import Callable
from functools import cache

from measure import Figures, in_a_line

PeerSettings = dict[str, str]
Choices = dict[str, list[str]]
"""The values to try for each setting. The search starts from the first."""
_CHOICES = {"allocator": ["any", "small", "stock"], "spin": ["stock", "short"], "compile": ["no", "layers", "model"]}
EXPERTS = {"experts": ["grouped_mm", "eager"]}


def add_arguments(parser: argparse.ArgumentParser, *peers: str) -> None:
    """Add the flags of the search, with one for each peer that fixes or narrows its settings."""
    parser.epilog = __doc__
    parser.add_argument("--trial-steps", type=int, default=2, help="timed in each trial of the search")
    for peer in peers:
        parser.add_argument(f"--{peer}", type=_choices, default={}, metavar="SETTINGS", help="such as batch=1/2")


def batches(batch_size: int, flat: bool) -> list[str]:
    """Return the values of `batch` that divide a step evenly, and with `flat` their unpadded forms too."""
    sizes = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    return [*map(str, sizes), *(f"{size}flat" for size in sizes[1:] if flat)]


def search(peer: str, trial: Callable[[PeerSettings], Figures], batch: list[str], given: Choices) -> PeerSettings:
    """Return the peer's fastest settings, varying one at a time. The first of a trial's figures is its speed."""
    choices = {"batch": batch} | _CHOICES | given
    if wrong := set(choices["batch"]) - set(batch):
        sys.exit(f"--{peer}: batch cannot be {min(wrong)} here. Choose from {', '.join(batch)}.")

    @cache
    def speed(*values: str) -> float:
        settings = dict(zip(choices, values, strict=True))
        figures = trial(settings)
        print(f"trial, {peer} {as_text(settings)}: {in_a_line(figures)}", flush=True)
        return next(iter(figures.values()))

    best = {key: values[0] for key, values in choices.items()}
    for key, values in choices.items():
        if len(values) > 1:
            best = max((best | {key: value} for value in values), key=lambda settings: speed(*settings.values()))
    print(f"Measuring with --{peer} {as_text(best)}", flush=True)
    return best


def as_text(settings: PeerSettings) -> str:
    return ",".join(f"{key}={value}" for key, value in settings.items())


def _choices(text: str) -> Choices:
    """Parse a peer's flag, such as `batch=1/2,compile=no`."""
    given = {key: values.split("/") for key, _, values in (item.partition("=") for item in text.split(","))}
    for key, values in given.items():
        if key != "batch" and not set(values) <= set((_CHOICES | EXPERTS).get(key, ())):
            raise argparse.ArgumentTypeError(f"{key}={'/'.join(values)} is not a setting. See --help.")
    return given
