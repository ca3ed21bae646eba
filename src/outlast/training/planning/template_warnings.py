"""What a chat template needs that the job or the model lacks: variables that it reads, and trained tokens."""

import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase

from outlast.job.resolved import ModelSpec
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import QUESTION, ChatTemplate
from outlast.models.hub.origins import origin_of
from outlast.models.loading.adapters import continued_adapter

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight", "embeddings.weight")


def template_warnings(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    template = ChatTemplate(tokenizer)
    # Each stands twice in the lines that set it.
    unread = [name for name in spec.template_kwargs if len(re.findall(rf"\b{name}\b", template.source)) <= 2]
    warnings = [f"data.template_kwargs sets {name}, which the chat template does not read." for name in unread]
    trained = (spec.lora and spec.lora.tokens) or []
    if trained:
        warnings.append(
            f"The embeddings of {', '.join(trained)} are trained beside the adapters, as model.lora.tokens has it: "
            "the model must learn its chat template's tokens. An adapter export holds them, and needs peft to load."
        )
    if left := [token for token in untrained_tokens(spec, tokenizer) if token not in trained]:
        warnings.append(
            f"The chat template uses {', '.join(left)}, which {spec.pretrained} seems never to have been trained on, "
            "and this run leaves those embeddings as they are: the model may not learn to stop. Name them in "
            "model.lora.tokens, in a new run."
        )
    return warnings


def untrained_tokens(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The template's tokens that the model never learned, and that new adapters alone could not teach it."""
    if not (spec.lora and spec.pretrained) or continued_adapter(spec):
        return []
    if any(target.rpartition(".")[2] in ("embed_tokens", "lm_head") for target in spec.lora.targets or ()):
        return []
    template, added = ChatTemplate(tokenizer), tokenizer.get_added_vocab()
    text = template.attempt([QUESTION, {"role": "assistant", "content": "b"}])
    used = [token for token in dict.fromkeys(template.added.findall(text)) if token in added]
    used = [token for token in used if token not in spec.add_tokens]
    ordinary = (tokenizer.bos_token, tokenizer.eos_token)
    if not tokenizer.own_chat_template:
        return [token for token in used if token not in ordinary]
    # Many base models come with their instruct model's template, so the weights have to tell.
    others = sorted(added.values())[:256]
    sample = np.linspace(0, len(tokenizer) - 1, 64).astype(int).tolist()
    folder = origin_of(spec).folder
    rows = _embeddings(folder, [added[token] for token in used] + others + sample) if used else None
    if rows is None:  # before they are downloaded: a model that was taught a turn's end also stops at it
        taught = {*tokenizer.model_stops, tokenizer.eos_token}
        return [token for token in used if token == response_parser_of(template).after_answer and token not in taught]
    norms = np.linalg.norm(rows, axis=1) + 1e-30
    unit = rows / norms[:, None]
    twins = (unit[: len(used)] @ unit[len(used) : -len(sample)].T > 0.999).sum(axis=1) > 1
    # A row that no gradient reached has decayed to nothing, or moved only as the other unused rows did: the cosine
    # is 0.9998 in SmolLM2-135M, and 0.993 after its instruction tuning.
    faint = norms[: len(used)] < 0.02 * np.median(norms[-len(sample) :])
    return [token for token, unused in zip(used, twins | faint, strict=True) if unused]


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
