"""A loop's facts and outlast's own share the journal, where a name of the loop's never stands for one of ours."""

from outlast.runs.entries import Json
from outlast.runs.state import EXACTNESS

# Every name that outlast records or reads, but `evals_fit`, by which a loop may speak to the supervisor.
OURS = frozenset(
    {
        *EXACTNESS,
        *("content", "converses", "epoch_examples", "examples", "expected_memory", "flops_per_token", "hardware"),
        *("matrix_rate", "parameters", "peak_memory", "phases", "prepare_seconds", "step_seconds", "steps", "tokens"),
        *("model_revision", "model_type", "sources", "trained_parameters", "tuned_for", "warning"),
    }
)
_LOOP = "loop."


def as_journalled(facts: Json) -> Json:
    """A loop's facts, under names that are not ours."""
    return {_LOOP + name if name in OURS or name.startswith(_LOOP) else name: value for name, value in facts.items()}


def as_seen_by_loop(journalled: Json) -> Json:
    """Under a name that both use, a loop finds its own."""
    own = {name.removeprefix(_LOOP): value for name, value in journalled.items() if name.startswith(_LOOP)}
    return {name: value for name, value in journalled.items() if not name.startswith(_LOOP)} | own
