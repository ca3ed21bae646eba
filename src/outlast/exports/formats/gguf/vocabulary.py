"""A tokenizer as llama.cpp holds it, and whether llama.cpp will split text as it does."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix

import gguf
from gguf import TokenType
from tokenizers import AddedToken

from outlast.data.shared_form import prompt_form
from outlast.errors import InputError
from outlast.exports.formats.gguf.added_tokens import missplit_token
from outlast.exports.formats.gguf.chat_template import CONTINUING, llama_cpp_templates
from outlast.exports.tensors import Source
from outlast.models.chat.prompt_form import with_form
from outlast.models.chat.response_parser import response_parser_of, stop_token_ids
from outlast.models.chat.template import ChatTemplate, Templates, any_of, map_templates
from outlast.models.chat.tokenizer import opening_tokens

_SHORT_FORMS, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str) -> str:
    return rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# llama.cpp knows a way to split by name. These are its steps, and whether it takes a whole word without merging.
_SPLITS = {
    "gpt-2": (["ByteLevel"], False),
    "smollm": (["Digits", "ByteLevel"], False),
    "llama-bpe": ([_by_words(r"\p{N}{1,3}")], True),
    "dbrx": ([_by_words(r"\p{N}{1,3}")], False),
    "qwen2": ([_by_words(r"\p{N}")], False),
    "tekken": ([_by_case("", r"\p{N}")], True),
    "gpt-4o": ([_by_case(f"{_SHORT_FORMS}?", r"\p{N}{1,3}")], False),
}
_AWKWARD = "It's 12345.60, isn't it?  Héllo ﬁ ① 世界 🙂\n\n\tdef f(x):\n        return x**2   # OK"
# llama.cpp drops the spaces after special tokens only in a model of this name, which must have these.
_STRIPPING_NAME, _UNSTRIPPED = "Phi-3", {"<unk>", "<s>", "<|endoftext|>"}
# Beside EOS, llama.cpp ends an answer at the token of each of these roles.
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Vocabulary:
    """Raises InputError for a tokenizer that llama.cpp would not follow where this model is used."""

    def __init__(self, source: Source, key: str = "exports") -> None:
        self._tokenizer, self._size = (tokenizer := source.tokenizer), source.config.get_text_config().vocab_size
        self._stored, self._key = json.loads(tokenizer.backend_tokenizer.to_str()), key
        self._source = source
        self._ids, self.warnings = tokenizer.get_vocab(), list[str]()
        if self._stored["model"]["type"] != "BPE":
            raise self._refusal(f"it is {self._stored['model']['type']}, and not BPE")
        self._split = None if self._stored["model"].get("byte_fallback") else self._split_name()
        self._added = {
            self._spelling(token): token
            for token in tokenizer.added_tokens_decoder.values()
            if not self._is_merged(token)
        }
        self._added_pattern = re.compile(f"({any_of(self._added).pattern})")
        self._strips = _UNSTRIPPED | {"</s>"} <= self._ids.keys() and any(it.rstrip for it in self._added.values())

        turns = [{"role": role, "content": _AWKWARD} for role in ("user", "assistant", "user")]
        template = ChatTemplate(tokenizer)
        chat = template.attempt(turns, prompt=True) or template.attempt(turns[:1], prompt=True)
        plain = " ".join([_AWKWARD, *(tokenizer.decode([n]).strip() for n in self._some_words())])
        used, other = (chat, f"{plain}{tokenizer.eos_token} a") if source.converses else (plain, chat)
        opening = opening_tokens(tokenizer)
        self.adds_bos = opening == [tokenizer.bos_token_id] and (
            not source.converses or chat.startswith(tokenizer.bos_token)
        )
        # SentencePiece's space goes before all text or none, where transformers may put it only before the first.
        choices = sorted((True, False), key=lambda it: [bool(self._fault(text, it)) for text in (used, other)])
        self._adds_space = choices[0] and not self._split
        if fault := self._fault(used, self._adds_space) or (self._fault(plain, True) and self._fault(plain, False)):
            raise self._refusal(fault)
        if fault := self._fault(other, self._adds_space):
            what = "text that is not in the chat template" if source.converses else "chats"
            self.warnings.append(f"llama.cpp splits {what} otherwise: {fault}.")
        self.stops = stop_token_ids(tokenizer)
        if len({*self.stops, tokenizer.eos_token_id}) > len(_STOP_ROLES) + 1:
            cause = f"{key}: a GGUF names at most {len(_STOP_ROLES) + 1} stop tokens, and this model has more."
            raise InputError(f"{cause} Use format: hf, or name fewer in its generation_config.json.", key)
        self._markers = set(response_parser_of(template).markers.tokens) | {tokenizer.bos_token, tokenizer.eos_token}
        self.templates: Templates = llama_cpp_templates(tokenizer, source.spec.template_kwargs, self._strips)
        """Without the job's form."""

    def check_added_tokens(self) -> None:
        """It may read the job's rows."""

        def is_missplit(text: str) -> bool:
            # SentencePiece's space before a text is another matter, so either choice of it may give our tokens.
            return all(self._fault(f"{self._tokenizer.eos_token}x{text}", adds_space) for adds_space in (True, False))

        if token := missplit_token(self._source, self._markers, is_missplit, self._strips):
            cause = (
                f"{self._key}: llama.cpp would split the text around the added token {token} otherwise than training "
                "does, since a GGUF cannot hold a token's lstrip, rstrip or single_word."
            )
            rule = "rstrip alone, as the model's other tokens have" if self._strips else "none of the three"
            raise InputError(f"{cause} Give it {rule} in the tokenizer's files, or use format: hf.", self._key)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, known = self._tokenizer, {number: token for token, number in self._ids.items()}
        known |= {self._ids[token.content]: spelling for spelling, token in self._added.items()}
        tokens = [known.get(number, f"[PAD{number}]") for number in range(self._size)]
        writer.add_name(_STRIPPING_NAME if self._strips else "model")
        writer.add_tokenizer_model("gpt2" if self._split else "llama")
        writer.add_tokenizer_pre(self._split or "default")
        writer.add_token_list(tokens)
        writer.add_token_types([self._type(it) if n in known else TokenType.UNUSED for n, it in enumerate(tokens)])
        if self._split:
            # It wants at least one, and no text has this pair.
            writer.add_token_merges([" ".join(pair) for pair in self._stored["model"]["merges"]] or ["<| |>"])
        else:
            writer.add_token_scores([self._scores.get(token, -1e9) for token in tokens])
        writer.add_add_space_prefix(self._adds_space)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        # EOS stays what it is, since the template may print it.
        eos, others = tokenizer.eos_token_id, [stop for stop in self.stops if stop != tokenizer.eos_token_id]
        numbers = {"bos": tokenizer.bos_token_id, "eos": eos, "unknown": tokenizer.unk_token_id}
        numbers |= {"padding": tokenizer.pad_token_id, **dict(zip(_STOP_ROLES, others, strict=False))}
        for role, number in numbers.items():
            if (number := eos if role == "bos" and number is None else number) is not None:
                writer.add_uint32(f"tokenizer.ggml.{role}_token_id", number)
        templates = self._served_templates()
        if isinstance(templates, dict):
            writer.add_chat_template([{"name": name, "template": it} for name, it in templates.items()])
        else:
            writer.add_chat_template(templates)

    def _served_templates(self) -> Templates:
        if not self._source.converses:
            return CONTINUING
        form = prompt_form(self._source.data, self._tokenizer)
        takes_parts = ChatTemplate(self._tokenizer).takes_parts
        return map_templates(self.templates, lambda source: with_form(source, form, takes_parts))

    def _spelling(self, token: AddedToken) -> str:
        """llama.cpp finds and prints an added token as it is spelt, where SentencePiece's ▁ may stand for a space."""
        normalizer = self._tokenizer.backend_tokenizer.normalizer
        is_found_by_spaces = token.normalized and normalizer and normalizer.normalize_str("a b").endswith("a▁b")
        return str(token.content.replace("▁", " ") if is_found_by_spaces and not self._split else token.content)

    def _is_merged(self, token: AddedToken) -> bool:
        """Whether text reaches it through the merges, as with Gemma's runs of spaces. It is then an ordinary token."""
        return not self._split and "▁" in self._spelling(token) and token.content in self._scores

    def _refusal(self, fault: str) -> InputError:
        cause = f"{self._key}: llama.cpp would split text otherwise than this tokenizer ({fault})."
        return InputError(f"{cause} Use format: hf, or a tokenizer of a known family.", self._key)

    def _type(self, token: str) -> TokenType:
        if token in self._added:
            # llama-server leaves control tokens out of an answer, and we leave out only the markers of turns.
            is_hidden = token in self._markers or token in (self._tokenizer.pad_token, self._tokenizer.unk_token)
            return TokenType.CONTROL if is_hidden and self._added[token].special else TokenType.USER_DEFINED
        return TokenType.BYTE if not self._split and re.fullmatch("<0x[0-9A-F]{2}>", token) else TokenType.NORMAL

    def _split_name(self) -> str:
        steps, model, given = [], self._stored["model"], self._stored["pre_tokenizer"] or {}
        parts = given.get("pretokenizers", [given])
        for step in parts:
            if step.get("type") == "Split" and (step["behavior"], step["invert"]) in (
                ("Isolated", False),
                ("Removed", True),
            ):
                steps.append(step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n"))
            elif step.get("type") != "ByteLevel" or step["use_regex"]:
                steps.append(step.get("type") if step.get("individual_digits", True) else "numbers")
        if not any(step.get("type") == "ByteLevel" and not step["add_prefix_space"] for step in parts):
            raise self._refusal(
                "it is neither byte-level with no added space, nor SentencePiece with a token for each byte"
            )
        if not model["merges"]:
            return "gpt-2"
        names = [name for name, (own, _) in _SPLITS.items() if own == steps]
        if not names:
            raise self._refusal("it has a pattern of its own for words")
        return next((name for name in names if _SPLITS[name][1] == model.get("ignore_merges", False)), names[0])

    @cached_property
    def _scores(self) -> dict[str, float]:
        """llama.cpp joins the neighbours that make the token with the highest score."""
        merges = self._stored["model"]["merges"]
        return {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}

    def _some_words(self) -> list[int]:
        words = sorted(
            number for token, number in self._ids.items() if token.strip("▁Ġ").isalpha() and token.strip("▁Ġ").isascii()
        )
        return words[:: max(1, len(words) // 100)]

    def _fault(self, text: str, adds_space: bool) -> str:
        ours = self._tokenizer.convert_ids_to_tokens(self._tokenizer.encode(text, add_special_tokens=False))
        theirs = list(self._as_llama_cpp(text, adds_space))
        at = len(commonprefix([ours, theirs]))  # noqa: RUF071 (these are not paths)
        return "" if ours == theirs else f"{theirs[at : at + 3]} for {ours[at : at + 3]}"

    def _as_llama_cpp(self, text: str, adds_space: bool) -> Iterator[str]:
        """It knows no normalizer, and of the added tokens only their text."""
        backend, strips = self._tokenizer.backend_tokenizer, False
        for piece in self._added_pattern.split(text):
            if piece in self._added:
                strips = self._strips and piece not in _UNSTRIPPED
                yield self._added[piece].content
            elif (piece := piece.lstrip() if strips else piece) and self._split:
                words = backend.pre_tokenizer.pre_tokenize_str(piece)
                yield from (token.value for word, _ in words for token in backend.model.tokenize(word))
            elif piece:
                yield from self._joined(list((" " * adds_space + piece).replace(" ", "▁")))

    def _joined(self, pieces: list[str]) -> Iterator[str]:
        while pairs := [
            (self._scores.get(a + b, -1e9), -at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in self._ids
        ]:
            at = -max(pairs)[1]
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        for piece in pieces:
            yield from [piece] if piece in self._ids else (f"<0x{byte:02X}>" for byte in piece.encode())
