"""A plain transformers loop. It makes no logits for the opening of a pass, where nothing is learned."""

from pathlib import Path

import torch
from training_peers import DEVICE, load_model, load_rows, report, rows_at_once, steps_of
from transformers import AutoTokenizer


def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    """Return the rows as one tensor, padded with `filler` at the end, where causal attention never looks."""
    return torch.tensor([row + [filler] * (max(map(len, rows)) - len(row)) for row in rows], device=DEVICE)


def train(job, folder: Path, peer_settings) -> None:
    model = load_model(job, peer_settings).to(DEVICE).train()
    rows = load_rows(job, job["data"]["train"])
    if "input_ids" not in rows[0]:
        tokenizer = AutoTokenizer.from_pretrained(job["model"]["pretrained"])
        for row in rows:
            row["prompt_length"] = len(
                tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
            )
            row["input_ids"] = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
            row["labels"] = [-100] * row["prompt_length"] + row["input_ids"][row["prompt_length"] :]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=job["train"]["lr"], betas=(0.9, 0.95), fused=True)
    size = job["train"]["batch_size"]
    at_once = rows_at_once(peer_settings)
    tokens = 0
    for step in range(steps_of(job)):
        batch = rows[step * size : (step + 1) * size]
        total = 0
        labels = [row.get("labels", row["input_ids"]) for row in batch]
        # A tensor, so that a compiled model does not take it for a constant.
        target_count = torch.tensor(sum(label != -100 for row in labels for label in row[1:]), device=DEVICE)
        for start in range(0, size, at_once):
            part = batch[start : start + at_once]
            opening = min(row.get("prompt_length", 1) for row in part) - 1
            inputs = padded([row["input_ids"] for row in part], 0)
            targets = padded([row[opening:] for row in labels[start : start + at_once]], -100)
            options = {"use_cache": False, "num_items_in_batch": target_count, "logits_to_keep": targets.shape[1]}
            with torch.autocast(DEVICE, torch.bfloat16, enabled=job["train"]["precision"] == "bf16"):
                loss = model(input_ids=inputs, labels=targets, **options).loss
            loss.backward()
            total += loss.detach()
        tokens += sum(map(len, labels))
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        report(step=step + 1, tokens=tokens, loss=float(total))
