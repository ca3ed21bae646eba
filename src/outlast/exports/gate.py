"""An export's gate, `max_drop`: its verdict, with the interval of the change from the checkpoint on the same rows."""

import math
from statistics import fmean

from outlast.errors import OutlastError
from outlast.job.settings.evals import MaxDrop
from outlast.runs.views.pairing import Scored, pair_by_id, paired_metric
from outlast.stats.paired import Difference
from outlast.text import counted


def check_gate(name: str, gate: MaxDrop, checkpoint: Scored, export: Scored) -> str:
    """Return a sentence that says that an export passes its gate, or raise OutlastError if it does not.

    The export fails if it scores worse than its checkpoint by more than `max_drop` allows, or if either has no finite
    score. The interval only says how sure that verdict is.
    """
    metric = gate.metric.partition("/")[2]
    before = checkpoint.score.get("metrics", {}).get(metric)
    after = export.score["metrics"].get(metric)
    failure = f"Export {name} fails its gate"
    if before is None or not math.isfinite(before):
        raise OutlastError(f"{failure}: the unquantized model has no finite {gate.metric} to compare.")
    if after is None or not math.isfinite(after):
        raise OutlastError(f"{failure}: the export has no finite {gate.metric} to compare.")

    worse = 1 if export.is_lower_better(metric) else -1
    drop = worse * (after - before)
    allowed = gate.relative * abs(before)
    verdict = (
        f"{gate.metric} went from {before:.6g} to {after:.6g}, {_drop_text(drop, before)}, "
        f"and max_drop allows {gate.relative * 100:.3g}%."
    )
    difference = paired_metric(metric, export, pair_by_id(checkpoint.rows, export.rows), as_ratio=True)
    verdict += _interval_sentence(difference, worse, before, allowed)
    if drop > allowed:
        raise OutlastError(f"{failure}: {verdict} Use more bits or a smaller group_size, or allow more.")
    if metric == "accuracy" and (loss := _loss_as_written(checkpoint, export, gate.relative)):
        raise OutlastError(f"{failure}: {loss} Use more bits or a smaller group_size, or allow more.")
    return f"Export {name} passes its gate: {verdict}"


def _loss_as_written(checkpoint: Scored, export: Scored, relative: float) -> str | None:
    """Return a sentence if a classifier's own answers lose more accuracy than is allowed, and else None.

    Its `accuracy` takes the likeliest label for an answer that is none. No other runtime does that.
    """
    if not all(scored.rows and "no_label" in scored.rows[0] for scored in (checkpoint, export)):
        return None
    before, after = (
        fmean(row["correct"] and not row["no_label"] for row in scored.rows) for scored in (checkpoint, export)
    )
    if before - after <= relative * before:
        return None
    return (
        f"more of its answers are no label. With those as wrong, as in other runtimes, accuracy went from {before:.6g} "
        f"to {after:.6g}, {_drop_text(before - after, before)}, and max_drop allows {relative * 100:.3g}%."
    )


def _interval_sentence(difference: Difference | None, worse: int, before: float, allowed: float) -> str:
    """Return a sentence on the drop's interval, to append, or "" if there is none. `worse` is the sign of a drop."""
    if not difference or difference.low is None or difference.high is None:
        return ""
    least, most = sorted((worse * difference.low, worse * difference.high))
    interval = f"{_drop_text(least, before)} to {_drop_text(most, before)}"
    doubt = ", so other rows could give the other verdict" if least <= allowed < most else ""
    return f" On these {counted(difference.rows, 'row')}, the 95% interval is from {interval}{doubt}."


def _drop_text(drop: float, before: float) -> str:
    """Format a drop as a share of the score `before` it, as in `2.5% worse`, or as a number if that score is 0."""
    if not drop:
        return "no change"
    amount = f"{abs(drop / before) * 100:.3g}%" if before else f"{abs(drop):.3g}"
    return f"{amount} {'worse' if drop > 0 else 'better'}"
