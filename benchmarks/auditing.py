"""How many planted errors `outlast audit` has among its first rows, which are 1.25 times as many as the errors.

    python benchmarks/auditing.py text [--seed 0]    about 10 minutes
    python benchmarks/auditing.py labels             about 2 minutes

text trains the default job with LoRA on 160 short instructions, 8 of which have another row's answer, and audits it.
labels needs no training. It takes 40 rows of each of 10 easily confused intents of banking77, changes 16 labels at
random, and ranks the rows by the audit's left-out classifier on the starting model's vectors. It does that 20 times.
"""

import argparse
import csv
import json
import os
import random
import tempfile
from pathlib import Path

import numpy as np

import outlast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTENTS = (
    "unable_to_verify_identity verify_my_identity why_verify_identity verify_source_of_funds change_pin pin_blocked "
    "passcode_forgotten compromised_card lost_or_stolen_card card_not_working"
)


def audit_text(data: Path, seed: int) -> None:
    generator = random.Random(seed)
    rows = json.loads((data / "finetune/alpaca_instruction_data.json").read_text())
    rows = [row for row in rows if len(row["output"]) < 120]
    generator.shuffle(rows)
    rows, others = rows[:160], rows[160:]
    planted = generator.sample(range(len(rows)), 8)
    for index in sorted(planted):
        rows[index]["output"] = generator.choice(others)["output"]
    job = {
        "model": {"pretrained": MODEL, "lora": {"rank": 8}},
        "data": {"train": rows, "validation": 0.15},
        "evals": {"val": {"baseline": False, "every": "100%"}},
        "drift": False,
        "exports": {},
    }
    with tempfile.TemporaryDirectory() as folder:
        found = outlast.audit(outlast.run(job, dir=Path(folder, "run")), limit=10)
    print(f"{sum(suspect['line'] - 1 in planted for suspect in found)} of 8 planted errors are in the first 10 rows.")


def audit_labels(data: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from outlast.api.audit.evidence import Witness
    from outlast.api.audit.label_noise import left_out_log_probs
    from outlast.data.tokenize.renderer import ConversationRenderer
    from outlast.models.chat.template import ChatTemplate

    with (data / "classify/banking77_train.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    sampler = random.Random(0)
    by_intent = [[row["text"] for row in rows if row["category"] == intent] for intent in INTENTS.split()]
    texts = [text for of_intent in by_intent for text in sampler.sample(of_intent, 40)]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").eval()
    renderer = ConversationRenderer(ChatTemplate(AutoTokenizer.from_pretrained(MODEL)))
    vectors = Witness(model, "plain", renderer).vectors(texts)
    for name, used in (("Words and the model's vectors", vectors), ("Words alone", np.zeros_like(vectors))):
        found = []
        for seed in range(20):
            generator = np.random.default_rng(seed)
            labels = np.arange(400) // 40
            planted = generator.choice(400, 16, replace=False)
            labels[planted] = (labels[planted] + generator.integers(1, 10, 16)) % 10
            of_given = left_out_log_probs(texts, used, labels)[np.arange(400), labels]
            found.append(np.isin(of_given.argsort()[:20], planted).sum())
        print(f"{name}: {np.mean(found):.1f} of 16 in the first 20 rows ({min(found)} to {max(found)}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("answers", choices=("text", "labels"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data = Path(os.environ["OUTLAST_TEST_DATA"])
    if arguments.answers == "text":
        audit_text(data, arguments.seed)
    else:
        audit_labels(data)


if __name__ == "__main__":
    main()
