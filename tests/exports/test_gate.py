"""The verdict of `max_drop`, and its interval."""

import pytest

from outlast.errors import OutlastError
from outlast.exports.gate import check_gate
from outlast.job.settings.evals import MaxDrop
from outlast.runs.views.pairing import Scored


@pytest.mark.parametrize(
    ("before", "after", "lower_is_better", "message"),
    [
        (2.0, 2.019, True, None),
        (2.0, 1.0, True, None),
        (2.0, 2.1, True, "from 2 to 2.1, 5% worse, and max_drop allows 1%"),
        (0.5, 0.9, False, None),
        (0.5, 0.4, False, "20% worse"),
        (-0.5, -0.6, False, "20% worse"),
        (2.0, float("nan"), True, "the export has no finite"),
        (None, 2.0, True, "the unquantized model has no finite"),
    ],
)
def test_the_gate_knows_which_way_is_worse(before, after, lower_is_better, message):
    export = Scored({"metrics": {"x": after}, "spread": {"x": {"lower_is_better": lower_is_better}}}, [])
    arguments = "it", MaxDrop(metric="val/x", relative=0.01), Scored({"metrics": {"x": before}}, []), export
    if message:
        with pytest.raises(OutlastError, match=message):
            check_gate(*arguments)
    else:
        assert check_gate(*arguments).startswith("Export it passes its gate") and "interval" not in check_gate(
            *arguments
        )


def answers(right, rows):
    scored = [{"id": str(index), "correct": index < right} for index in range(rows)]
    return Scored({"metrics": {"accuracy": right / rows}}, scored)


def test_a_verdict_says_whether_other_rows_could_give_the_other_one():
    gate = MaxDrop(metric="val/accuracy", relative=0.05)
    assert check_gate("it", gate, answers(18, 20), answers(18, 20)) == (
        "Export it passes its gate: val/accuracy went from 0.9 to 0.9, no change, and max_drop allows 5%. On these 20 "
        "rows, the 95% interval is from 17.9% better to 17.9% worse, so other rows could give the other verdict."
    )
    assert check_gate("it", gate, answers(900, 1000), answers(890, 1000)).endswith("to 2.03% worse.")
    with pytest.raises(OutlastError, match=r"from 9.21% worse to 13.4% worse\. Use more bits"):
        check_gate("it", gate, answers(900, 1000), answers(800, 1000))


def test_an_export_that_stops_writing_labels_fails_although_its_likeliest_labels_are_right():
    def labels(strays):
        rows = [row | {"no_label": index < strays} for index, row in enumerate(answers(18, 20).rows)]
        return answers(18, 20)._replace(rows=rows)

    gate = MaxDrop(metric="val/accuracy", relative=0.1)
    assert "passes" in check_gate("it", gate, labels(0), labels(1))
    assert "passes" in check_gate("it", gate, labels(20), labels(20))
    with pytest.raises(OutlastError, match=r"no label.* from 0\.9 to 0\.45, 50% worse, and max_drop allows 10%"):
        check_gate("it", gate, labels(0), labels(9))
