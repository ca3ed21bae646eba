"""A tokenizer as a GGUF holds it, and a simulation of llama.cpp that shows whether it will give the same tokens."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix

import gguf
from gguf import TokenType
from tokenizers import AddedToken

from outlast.errors import InputError
from outlast.exports.formats.gguf.added_tokens import find_missplit_token
from outlast.exports.formats.gguf.chat_template import TEXT_CONTINUATION_TEMPLATE, llama_cpp_templates
from outlast.exports.formats.gguf.pre_tokenizers import UnknownPreTokenizer, pre_tokenizer_name
from outlast.exports.source import ExportSource
from outlast.models.chat.prompt_form import with_form
from outlast.models.chat.response_parser import response_parser_of, stop_token_ids
from outlast.models.chat.template import ChatTemplate, Templates, any_of, map_templates
from outlast.models.chat.tokenizer import opening_tokens

_AWKWARD_TEXT = "It's 12345.60, isn't it?  Héllo ﬁ ① 世界 🙂\n\n\tdef f(x):\n        return x**2   # OK"
_TRIAL_WORDS = 100
_NO_MERGE_SCORE = -1e9
# llama.cpp drops the spaces after added tokens only in a model of this name.
_STRIPPING_MODEL_NAME = "Phi-3"
# Such a model must have these tokens and `</s>`, and llama.cpp keeps the spaces after these.
_NEVER_STRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
# Beside EOS, llama.cpp ends an answer at the token of each of these roles.
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Vocabulary:
    """The tokenizer part of a GGUF, for a byte-level or a SentencePiece BPE tokenizer.

    Raises InputError if llama.cpp would tokenize the kind of text that this model is used on differently.
    """

    def __init__(self, source: ExportSource, key: str = "exports") -> None:
        """`key` is the job's setting that errors point to."""
        tokenizer = source.tokenizer
        self._source = source
        self._key = key
        self._tokenizer = tokenizer
        self._tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
        self._token_ids = tokenizer.get_vocab()
        self.warnings: list[str] = []
        self._pre_tokenizer = self._find_pre_tokenizer()
        """llama.cpp's name for a byte-level tokenizer's pre-tokenizer. None for SentencePiece."""
        self._added_tokens = {
            self._spelling(token): token
            for token in tokenizer.added_tokens_decoder.values()
            if not self._is_reached_by_merges(token)
        }
        self._added_token_pattern = re.compile(f"({any_of(self._added_tokens).pattern})")
        has_tokens_for_stripping = (_NEVER_STRIPPED | {"</s>"}).issubset(self._token_ids)
        self._strips_after_tokens = has_tokens_for_stripping and any(t.rstrip for t in self._added_tokens.values())

        template = ChatTemplate(tokenizer)
        trial_chat = _trial_chat(template)
        self.adds_bos = self._should_add_bos(trial_chat)
        """Whether llama.cpp is told to put BOS before every prompt."""
        self._adds_space_prefix = self._choose_space_prefix(trial_chat)
        self.stop_token_ids = stop_token_ids(tokenizer)
        if len({*self.stop_token_ids, tokenizer.eos_token_id}) > len(_STOP_ROLES) + 1:
            cause = f"{key}: a GGUF names at most {len(_STOP_ROLES) + 1} stop tokens, and this model has more."
            raise InputError(f"{cause} Use format: hf, or name fewer in its generation_config.json.", key)
        self._turn_markers = {*response_parser_of(template).markers.tokens, tokenizer.bos_token, tokenizer.eos_token}
        self.templates = llama_cpp_templates(tokenizer, source.spec.template_kwargs, self._strips_after_tokens)
        """The chat templates as adapted for llama.cpp, still without the job's `data.format`."""

    def check_added_tokens(self) -> None:
        """Raise InputError if llama.cpp cannot follow the rules of an added token in use. This may read the rows."""

        def is_missplit(text: str) -> bool:
            # SentencePiece's space prefix is checked elsewhere, so the text passes if either choice gives our tokens.
            text = f"{self._tokenizer.eos_token}x{text}"
            return all(self._difference(text, adds_space_prefix) for adds_space_prefix in (True, False))

        token = find_missplit_token(self._source, self._turn_markers, is_missplit, self._strips_after_tokens)
        if not token:
            return
        cause = (
            f"{self._key}: llama.cpp would split the text around the added token {token} otherwise than training "
            "does, since a GGUF cannot hold a token's lstrip, rstrip or single_word."
        )
        rule = "rstrip alone, as the model's other tokens have" if self._strips_after_tokens else "none of the three"
        raise InputError(f"{cause} Give it {rule} in the tokenizer's files, or use format: hf.", self._key)

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Add the tokenizer, its special tokens and the chat templates to a GGUF."""
        writer.add_name(_STRIPPING_MODEL_NAME if self._strips_after_tokens else "model")
        writer.add_tokenizer_model("gpt2" if self._pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self._pre_tokenizer or "default")
        self._add_tokens(writer)
        writer.add_add_space_prefix(self._adds_space_prefix)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        for role, token_id in self._special_token_ids().items():
            if token_id is not None:
                writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token_id)
        templates = self._served_templates()
        if isinstance(templates, dict):
            writer.add_chat_template([{"name": name, "template": source} for name, source in templates.items()])
        else:
            writer.add_chat_template(templates)

    def _add_tokens(self, writer: gguf.GGUFWriter) -> None:
        """Add a token and its type for every row of the embeddings, and the merges or scores by which tokens join."""
        tokens_by_id = {token_id: token for token, token_id in self._token_ids.items()}
        tokens_by_id |= {self._token_ids[token.content]: spelling for spelling, token in self._added_tokens.items()}
        tokens = []
        types = []
        for token_id in range(self._source.config.get_text_config().vocab_size):
            if token_id in tokens_by_id:
                tokens.append(tokens_by_id[token_id])
                types.append(self._token_type(tokens_by_id[token_id]))
            else:
                tokens.append(f"[PAD{token_id}]")
                types.append(TokenType.UNUSED)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self._pre_tokenizer:
            merges = [" ".join(pair) for pair in self._tokenizer_json["model"]["merges"]]
            # llama.cpp wants at least one merge, and no text has this pair.
            writer.add_token_merges(merges or ["<| |>"])
        else:
            writer.add_token_scores([self._merge_scores.get(token, _NO_MERGE_SCORE) for token in tokens])

    def _special_token_ids(self) -> dict[str, int | None]:
        """Return the token for each of llama.cpp's roles. Further stop tokens take roles that also end an answer."""
        tokenizer = self._tokenizer
        # EOS keeps its role even if another token ends answers, since the chat template may print it.
        eos = tokenizer.eos_token_id
        other_stops = [stop for stop in self.stop_token_ids if stop != eos]
        return {
            "bos": eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
            "eos": eos,
            "unknown": tokenizer.unk_token_id,
            "padding": tokenizer.pad_token_id,
            **dict(zip(_STOP_ROLES, other_stops, strict=False)),
        }

    def _served_templates(self) -> Templates:
        """Return the chat templates to store, which put the job's `data.format` around each prompt."""
        if not self._source.converses:
            return TEXT_CONTINUATION_TEMPLATE
        takes_parts = ChatTemplate(self._tokenizer).takes_parts
        return map_templates(self.templates, lambda source: with_form(source, self._source.prompt_form, takes_parts))

    def _token_type(self, token: str) -> TokenType:
        """Return ggml's type for a token. Of the special tokens, only turn markers, padding and `unk` are CONTROL."""
        if token in self._added_tokens:
            # llama-server leaves CONTROL tokens out of an answer, and other special tokens may be part of an answer.
            is_hidden = token in self._turn_markers or token in (self._tokenizer.pad_token, self._tokenizer.unk_token)
            return TokenType.CONTROL if is_hidden and self._added_tokens[token].special else TokenType.USER_DEFINED
        if not self._pre_tokenizer and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        return TokenType.NORMAL

    def _find_pre_tokenizer(self) -> str | None:
        """Return llama.cpp's name for the pre-tokenizer, or None for SentencePiece. Refuses any other tokenizer."""
        model = self._tokenizer_json["model"]
        if model["type"] != "BPE":
            raise self._refusal(f"it is {model['type']}, and not BPE")
        if model.get("byte_fallback"):
            return None
        try:
            return pre_tokenizer_name(self._tokenizer_json)
        except UnknownPreTokenizer as error:
            raise self._refusal(str(error)) from None

    def _refusal(self, reason: str) -> InputError:
        cause = f"{self._key}: llama.cpp would split text otherwise than this tokenizer ({reason})."
        return InputError(f"{cause} Use format: hf, or a tokenizer of a known family.", self._key)

    def _spelling(self, token: AddedToken) -> str:
        """Return an added token's text for the GGUF, with spaces for SentencePiece's ▁ where a space would match it.

        llama.cpp finds and prints an added token exactly as it is spelt.
        """
        normalizer = self._tokenizer.backend_tokenizer.normalizer
        if self._pre_tokenizer or not token.normalized or not normalizer:
            return str(token.content)
        normalizes_spaces = normalizer.normalize_str("a b").endswith("a▁b")
        return str(token.content.replace("▁", " ") if normalizes_spaces else token.content)

    def _is_reached_by_merges(self, token: AddedToken) -> bool:
        """Return whether an added token acts as an ordinary one, which merges produce, like Gemma's runs of spaces."""
        return not self._pre_tokenizer and "▁" in self._spelling(token) and token.content in self._merge_scores

    def _should_add_bos(self, trial_chat: str) -> bool:
        """Return whether the model's prompts begin with BOS: by the tokenizer, and for a chat model by its template."""
        if opening_tokens(self._tokenizer) != [self._tokenizer.bos_token_id]:
            return False
        return not self._source.converses or trial_chat.startswith(self._tokenizer.bos_token)

    def _choose_space_prefix(self, trial_chat: str) -> bool:
        """Return whether llama.cpp should put SentencePiece's space before text, after trying both choices.

        llama.cpp adds that space after every added token or never, where transformers may add it only at the very
        start, so one choice may not suit both chats and plain text. A difference in the kind of text that the model
        is used on raises InputError, and a difference in the other kind adds a warning.
        """
        words = [self._tokenizer.decode([token_id]).strip() for token_id in self._trial_word_ids()]
        plain_text = " ".join([_AWKWARD_TEXT, *words])
        if self._source.converses:
            main_text = trial_chat
            other_text = f"{plain_text}{self._tokenizer.eos_token} a"
        else:
            main_text = plain_text
            other_text = trial_chat

        def failures(adds_space: bool) -> list[bool]:
            return [bool(self._difference(text, adds_space)) for text in (main_text, other_text)]

        adds_space_prefix = not self._pre_tokenizer and failures(True) <= failures(False)
        main_difference = self._difference(main_text, adds_space_prefix)
        if main_difference:
            raise self._refusal(main_difference)
        if self._difference(plain_text, True) and self._difference(plain_text, False):
            raise self._refusal(self._difference(plain_text, False))
        other_difference = self._difference(other_text, adds_space_prefix)
        if other_difference:
            kind = "text that is not in the chat template" if self._source.converses else "chats"
            self.warnings.append(f"llama.cpp splits {kind} otherwise: {other_difference}.")
        return adds_space_prefix

    def _trial_word_ids(self) -> list[int]:
        """Return the ids of about a hundred tokens that are plain ASCII words, taken evenly from the vocabulary."""
        word_ids = []
        for token, token_id in self._token_ids.items():
            word = token.strip("▁Ġ")  # the two kinds of tokenizer write a leading space as these
            if word.isalpha() and word.isascii():
                word_ids.append(token_id)
        return sorted(word_ids)[:: max(1, len(word_ids) // _TRIAL_WORDS)]

    @cached_property
    def _merge_scores(self) -> dict[str, float]:
        """A SentencePiece score for each token that a merge makes: the earlier its first merge, the higher."""
        scores: dict[str, float] = {}
        for rank, pair in enumerate(self._tokenizer_json["model"]["merges"]):
            scores.setdefault("".join(pair), -float(rank))
        return scores

    def _difference(self, text: str, adds_space_prefix: bool) -> str:
        """Describe the first tokens of a text at which llama.cpp differs from the tokenizer, or return "" if none."""
        ours = self._tokenizer.convert_ids_to_tokens(self._tokenizer.encode(text, add_special_tokens=False))
        theirs = list(self._tokenize_as_llama_cpp(text, adds_space_prefix))
        if ours == theirs:
            return ""
        start = len(commonprefix([ours, theirs]))  # noqa: RUF071 (these are not paths)
        return f"{theirs[start : start + 3]} for {ours[start : start + 3]}"

    def _tokenize_as_llama_cpp(self, text: str, adds_space_prefix: bool) -> Iterator[str]:
        """Yield the tokens that llama.cpp would give, which has no normalizer and finds added tokens by text alone."""
        backend = self._tokenizer.backend_tokenizer
        strips_spaces = False
        for piece in self._added_token_pattern.split(text):
            if piece in self._added_tokens:
                strips_spaces = self._strips_after_tokens and piece not in _NEVER_STRIPPED
                yield self._added_tokens[piece].content
                continue
            if strips_spaces:
                piece = piece.lstrip()
            if not piece:
                continue
            if self._pre_tokenizer:
                for word, _ in backend.pre_tokenizer.pre_tokenize_str(piece):
                    yield from (token.value for token in backend.model.tokenize(word))
            else:
                yield from self._tokenize_as_sentencepiece(f" {piece}" if adds_space_prefix else piece)

    def _tokenize_as_sentencepiece(self, text: str) -> Iterator[str]:
        """Yield llama.cpp's SentencePiece tokens for a text that holds no added token.

        Starting from characters, it keeps joining the neighbours that make the token with the highest score, leftmost
        first. A character that is no token becomes byte tokens.
        """
        pieces = list(text.replace(" ", "▁"))
        while True:
            scores = {
                index: self._merge_scores.get(left + right, _NO_MERGE_SCORE)
                for index, (left, right) in enumerate(pairwise(pieces))
                if left + right in self._token_ids
            }
            if not scores:
                break
            best = max(scores, key=scores.__getitem__)
            pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
        for piece in pieces:
            if piece in self._token_ids:
                yield piece
            else:
                yield from (f"<0x{byte:02X}>" for byte in piece.encode())


def _trial_chat(template: ChatTemplate) -> str:
    """Render a prompt of three turns of awkward text, or of one turn if the template refuses three."""
    turns = [{"role": role, "content": _AWKWARD_TEXT} for role in ("user", "assistant", "user")]
    return template.try_render(turns, prompt=True) or template.try_render(turns[:1], prompt=True)
