"""`outlast init`'s job, as written, against TF-IDF on Banking77's intents (Casanueva et al. 2020, CC BY 4.0).

A set is 10 intents that are easily confused, or all 77, with 40 random training rows of each. The three sets of 10 were
chosen by their names before any training, and no default is tuned on them. Both classifiers are scored on the official
test rows of those intents. TF-IDF learns from every row of the file, and outlast from those that its job does not hold
out. With --planted, 4% of the labels are changed at random first, and `audit` has to find them.
"""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import OUTLAST, Figures, data_folder, in_a_line, measure
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union

import outlast

SETS = {
    "transfers": """balance_not_updated_after_bank_transfer beneficiary_not_allowed cancel_transfer declined_transfer
        failed_transfer pending_transfer transfer_fee_charged transfer_into_account transfer_not_received_by_recipient
        transfer_timing""",
    "top-ups": """automatic_top_up pending_top_up top_up_by_bank_transfer_charge top_up_by_card_charge
        top_up_by_cash_or_cheque top_up_failed top_up_limits top_up_reverted topping_up_by_card verify_top_up""",
    "cards": """card_arrival card_delivery_estimate card_linking activate_my_card get_physical_card order_physical_card
        getting_spare_card getting_virtual_card get_disposable_virtual_card disposable_card_limits""",
}
ROWS_OF_AN_INTENT = 40
PLANTED_SHARE = 0.04
Rows = list[dict[str, str]]


def rows_of(part: str, name: str) -> Rows:
    with (data_folder() / f"classify/banking77_{part}.csv").open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if name == "all" or row["category"] in SETS[name].split()]


def training_rows(name: str, generator: random.Random) -> Rows:
    by_intent: dict[str, Rows] = {}
    for row in rows_of("train", name):
        by_intent.setdefault(row["category"], []).append(row)
    chosen = [row for rows in by_intent.values() for row in generator.sample(rows, min(ROWS_OF_AN_INTENT, len(rows)))]
    generator.shuffle(chosen)
    return chosen


def plant_errors(rows: Rows, generator: random.Random) -> set[str]:
    """Give some rows another label, and return their texts."""
    labels = sorted({row["category"] for row in rows})
    changed = generator.sample(rows, round(PLANTED_SHARE * len(rows)))
    for row in changed:
        row["category"] = generator.choice([label for label in labels if label != row["category"]])
    return {row["text"].strip() for row in changed}


def tfidf_errors(train: Rows, test: Rows) -> int:
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    classifier = make_pipeline(make_union(words, characters), LogisticRegression(C=10, max_iter=1000))
    classifier.fit([row["text"] for row in train], [row["category"] for row in train])
    predictions = classifier.predict([row["text"] for row in test])
    return sum(prediction != row["category"] for prediction, row in zip(predictions, test, strict=True))


def figures_of_predictions(predictions: list[dict], test: Rows) -> Figures:
    is_right = np.array([ours["prediction"] == row["category"] for ours, row in zip(predictions, test, strict=True)])
    confidences = np.array([row["confidence"] for row in predictions])
    surest = np.argsort(-confidences, kind="stable")[: round(0.7 * len(test))]
    bins = np.minimum((confidences * 10).astype(int), 9)
    return {
        "errors": int((~is_right).sum()),
        "accuracy of the surest 70%": is_right[surest].mean(),
        "calibration error": np.abs(np.bincount(bins, confidences - is_right)).sum() / len(test),
    }


def run_set(name: str, folder: Path, plants_errors: bool, overrides: list[str]) -> Figures:
    generator = random.Random(0)
    train = training_rows(name, generator)
    test = rows_of("test", name)
    planted = plant_errors(train, generator) if plants_errors else set()
    folder.mkdir(parents=True)
    with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "category"])
        writer.writeheader()
        writer.writerows(train)

    began = time.perf_counter()
    measure([*OUTLAST, "init", "rows.csv"], cwd=folder, interval=5)
    measure([*OUTLAST, "run", "job.yaml", *overrides], cwd=folder, interval=5)
    figures = {"seconds": time.perf_counter() - began, "test rows": len(test)}
    figures["TF-IDF's errors"] = tfidf_errors(train, test)
    run = folder / "runs/job"
    figures |= figures_of_predictions(outlast.open(run).predict([{"text": row["text"]} for row in test]), test)
    if planted:
        suspects = outlast.audit(run, limit=round(1.25 * len(planted)))
        figures["planted"] = len(planted)
        figures["found"] = sum(suspect["input"].strip() in planted for suspect in suspects)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings to lay over init's job, as in train.lr=auto")
    parser.add_argument("--sets", nargs="+", choices=[*SETS, "all"], default=list(SETS))
    parser.add_argument("--planted", action="store_true", help="change some labels, and audit the run")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.sets:
            figures = run_set(
                name, (options.keep or Path(scratch)).absolute() / name, options.planted, options.overrides
            )
            print(f"{name}: {in_a_line(figures)}", flush=True)


if __name__ == "__main__":
    main()
