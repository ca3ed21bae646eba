"""Warnings about a chat template's tokens that the model cannot learn to use."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from transformers import GenerationConfig, PreTrainedTokenizerBase

from outlast.data.readers.rows import BadRow
from outlast.data.templates import Template
from outlast.job.resolved import ModelSpec
from outlast.job.section import as_list
from outlast.models.hub import model_folder
from outlast.models.tokenizer import turn_endings

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight", "embeddings.weight")


def template_warnings(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    warnings = []
    if turn_endings(tokenizer)[0] not in {*tokenizer.get_added_vocab(), tokenizer.eos_token}:
        warnings.append(
            "The chat template ends the last assistant turn with no token of this tokenizer, so the model will not "
            "learn to stop. Set data.chat_template to a file that ends each such turn with {{ eos_token }}."
        )
    if spec.lora and spec.pretrained and (untrained := _untrained(spec.pretrained, spec.revision, tokenizer)):
        warnings.append(
            f"The chat template uses {', '.join(untrained)}, which {spec.pretrained} seems never to have been "
            "trained on, and LoRA leaves embeddings as they are: the model may not learn to stop. Start from the "
            "instruct model, remove model.lora, or set data.chat_template to a template without these tokens."
        )
    return warnings


def _untrained(name: str, revision: str | None, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    template, added = Template(tokenizer), tokenizer.get_added_vocab()
    try:
        text = template.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    except BadRow:
        return []
    used = [token for token in dict.fromkeys(template.added.findall(text)) if token in added]
    ordinary = (tokenizer.bos_token, tokenizer.eos_token)
    if not tokenizer.own_chat_template:
        return [token for token in used if token not in ordinary]
    # Many base models come with their instruct model's template, so the weights have to tell.
    others = sorted(added.values())[:256]
    sample = np.linspace(0, len(tokenizer) - 1, 64).astype(int).tolist()
    folder, _ = model_folder(name, revision, weights=False, key="model.pretrained")
    rows = _embeddings(folder, [added[token] for token in used] + others + sample) if used else None
    if rows is None:  # before they are downloaded: a model that was taught a turn's end also stops at it
        ending = turn_endings(tokenizer)[0]
        return [ending] if ending in used and added[ending] not in _stops(folder, tokenizer) else []
    norms = np.linalg.norm(rows, axis=1) + 1e-30
    unit = rows / norms[:, None]
    twins = (unit[: len(used)] @ unit[len(used) : -len(sample)].T > 0.999).sum(axis=1) > 1
    # A row that no gradient reached has decayed to nothing, or moved only as the other unused rows did: the cosine
    # is 0.9998 in SmolLM2-135M, and 0.993 after its instruction tuning.
    faint = norms[: len(used)] < 0.02 * np.median(norms[-len(sample) :])
    return [token for token, unused in zip(used, twins | faint, strict=True) if unused]


def _stops(folder: Path, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    try:
        stops = GenerationConfig.from_pretrained(folder).eos_token_id
    except (OSError, ValueError):
        stops = []
    return [tokenizer.eos_token_id, *as_list(stops)]


def _embeddings(folder: Path, ids: list[int]) -> np.ndarray | None:
    """These rows of the embedding, if the weights are on this machine."""
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for name in (name for name in file.keys() if name.endswith(_EMBEDDINGS)):  # noqa: SIM118 (not a dict)
                    table = file.get_slice(name)
                    if max(ids) < table.get_shape()[0]:
                        return np.concatenate([table[at : at + 1].float().numpy() for at in ids])
        except SafetensorError:  # loading the model will say what is wrong
            return None
    return None
