"""What a chat template needs that the job or the model lacks: variables that it reads, and trained tokens."""

import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase

from outlast.job.resolved import ModelSpec
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import SAMPLE_QUESTION, ChatTemplate
from outlast.models.hub.origins import origin_of
from outlast.models.loading.adapters import continued_adapter

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight", "embeddings.weight")
_COMPARED_ADDED_TOKENS = 256
_SAMPLED_TOKENS = 64
# Unused embeddings have a cosine of 0.9998 with each other in SmolLM2-135M, and 0.993 after its instruction tuning.
_TWIN_COSINE = 0.999
_FAINT_SHARE_OF_MEDIAN = 0.02


def template_warnings(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return warnings about variables that the chat template never reads, and its tokens that the model never saw."""
    template = ChatTemplate(tokenizer)
    warnings = []
    for name in spec.template_kwargs:
        # The lines that we add to the template to set a variable name it twice.
        if len(re.findall(rf"\b{name}\b", template.source)) <= 2:
            warnings.append(f"data.template_kwargs sets {name}, which the chat template does not read.")
    trained = spec.lora.tokens if spec.lora and spec.lora.tokens else []
    if trained:
        warnings.append(
            f"The embeddings of {', '.join(trained)} are trained beside the adapters, as model.lora.tokens has it: "
            "the model must learn its chat template's tokens. An adapter export holds them, and needs peft to load."
        )
    left_untrained = [token for token in untrained_tokens(spec, tokenizer) if token not in trained]
    if left_untrained:
        warnings.append(
            f"The chat template uses {', '.join(left_untrained)}, which {spec.pretrained} seems never to have been "
            "trained on, and this run leaves those embeddings as they are: the model may not learn to stop. Name them "
            "in model.lora.tokens, in a new run."
        )
    return warnings


def untrained_tokens(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the chat template's tokens that the model never learned, and that new adapters alone could not teach."""
    if not (spec.lora and spec.pretrained) or continued_adapter(spec):
        return []
    if any(target.rpartition(".")[2] in ("embed_tokens", "lm_head") for target in spec.lora.targets or ()):
        return []
    template = ChatTemplate(tokenizer)
    added_tokens = tokenizer.get_added_vocab()
    rendered = template.try_render([SAMPLE_QUESTION, {"role": "assistant", "content": "b"}])
    found = dict.fromkeys(template.added_token_pattern.findall(rendered))
    used = [token for token in found if token in added_tokens and token not in spec.add_tokens]
    if not tokenizer.own_chat_template:
        return [token for token in used if token not in (tokenizer.bos_token, tokenizer.eos_token)]
    # Many base models come with their instruct model's template, so the weights have to tell.
    untrained = _untrained_by_embeddings(used, tokenizer, origin_of(spec).folder)
    if untrained is not None:
        return untrained
    # The weights are not downloaded yet. A model that was taught the end of a turn also stops at it.
    taught = {*tokenizer.model_stops, tokenizer.eos_token}
    return [token for token in used if token == response_parser_of(template).answer_stop and token not in taught]


def _untrained_by_embeddings(tokens: list[str], tokenizer: PreTrainedTokenizerBase, folder: Path) -> list[str] | None:
    """Return those of the added `tokens` whose embeddings no gradient seems to have reached.

    Such an embedding has decayed to nothing, or has moved only as the other unused ones did, and so has a twin among
    the added tokens. The result is None if `folder` has no weights to read.
    """
    if not tokens:
        return []
    added_ids = tokenizer.get_added_vocab()
    token_ids = [added_ids[token] for token in tokens]
    compared_ids = sorted(added_ids.values())[:_COMPARED_ADDED_TOKENS]
    sampled_ids = np.linspace(0, len(tokenizer) - 1, _SAMPLED_TOKENS).astype(int).tolist()
    embeddings = _read_embeddings(folder, token_ids + compared_ids + sampled_ids)
    if embeddings is None:
        return None
    boundaries = [len(token_ids), len(token_ids) + len(compared_ids)]
    norms = np.linalg.norm(embeddings, axis=1) + 1e-30
    token_norms, _, sampled_norms = np.split(norms, boundaries)
    token_directions, compared_directions, _ = np.split(embeddings / norms[:, None], boundaries)
    # Each token is among the compared ones, and so also matches itself.
    has_twin = (token_directions @ compared_directions.T > _TWIN_COSINE).sum(axis=1) > 1
    is_faint = token_norms < _FAINT_SHARE_OF_MEDIAN * np.median(sampled_norms)
    return [token for token, is_untrained in zip(tokens, has_twin | is_faint, strict=True) if is_untrained]


def _read_embeddings(folder: Path, token_ids: list[int]) -> np.ndarray | None:
    """Return the input embeddings of these tokens, or None if the model's folder has no weights that hold them."""
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                names = [name for name in file.keys() if name.endswith(_EMBEDDINGS)]  # noqa: SIM118 (not a dict)
                for name in names:
                    table = file.get_slice(name)
                    if max(token_ids) < table.get_shape()[0]:
                        return np.concatenate([table[row : row + 1].float().numpy() for row in token_ids])
        except SafetensorError:  # Loading the model will say what is wrong.
            return None
    return None
