"""How many of the user's rows a starter job holds out, for validation and for the test."""

from outlast.api.init.draft import Draft, Setting

# A smaller file needs its rows for training, and a tenth of it could not tell 85% right from 95%.
_FEWEST_EXAMPLES_FOR_A_TEST = 1000
_LARGEST_SHARE = 0.1
_EXAMPLES_FOR_EACH_LABEL = 2


def split_settings(examples: int, label_count: int, has_right_answers: bool, on_gpu: bool) -> Draft:
    """Return the shares to hold out of so many examples. `label_count` is 0 unless the answers are labels."""
    # Scoring a row on a CPU takes a third as long as training on it, and a run scores the validation rows six times.
    validation = 500 if on_gpu else 100
    # An answer that is right or wrong says less than a loss does, so such a score needs more rows.
    test = 3 * validation if has_right_answers else validation

    def share_for(wanted: int) -> float:
        wanted = max(wanted, _EXAMPLES_FOR_EACH_LABEL * label_count)
        return float(f"{min(_LARGEST_SHARE, wanted / max(examples, 1)):.1g}")

    draft = {"data.validation": Setting(share_for(validation), "this share is held out, for the scores")}
    if examples >= _FEWEST_EXAMPLES_FOR_A_TEST:
        draft["data.test"] = Setting(share_for(test), "and this share for the score to quote: nothing is chosen by it")
    if label_count:
        comment = "every label has rows in each part"
        if share_for(validation) * examples < label_count:
            comment = f"too few rows are held out to score all {label_count:,} labels: add rows, or raise validation"
        draft["data.stratify"] = Setting(True, comment)
    return draft
