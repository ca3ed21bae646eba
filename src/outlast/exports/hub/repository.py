"""Deciding where an export's files go in a repository that may hold others, and which of those they replace.

A repository has room for one model that transformers or peft loads, and for one GGUF of each quantization.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from outlast.errors import InputError
from outlast.exports.formats import FORMATS
from outlast.exports.formats.compressed import CompressedFormat
from outlast.exports.formats.gguf.format import DEFAULT_QUANTIZATION
from outlast.exports.formats.gguf.modelfile import MODELFILE
from outlast.exports.formats.gguf.reading import GGUF_FILE
from outlast.job.settings.evals import Export
from outlast.models.hub.files import ADAPTER_CONFIG, NAMED_TEMPLATES_FOLDER
from outlast.runs.layout import CARD

_SAFETENSORS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_PICKLE_FILE = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
# Left behind, these files would be read together with the new tokenizer, or in place of its template.
_OPTIONAL_TOKENIZER_FILE = re.compile(
    rf"special_tokens_map\.json|added_tokens\.json|tokenizer\.model|chat_template\.json|{NAMED_TEMPLATES_FOLDER}/[^/]+\.jinja"
)
# The row of our cards that names the format. It tells them from a README that somebody else wrote.
_CARD_FORMAT_ROW = re.compile(
    r"^\| Format \| (?:GGUF, (?P<quantization>\w+)|transformers,|peft |compressed-tensors:)", re.MULTILINE
)


@dataclass(frozen=True)
class Repository:
    """A repository's files at one commit."""

    name: str
    files: frozenset[str]
    read_text: Callable[[str], str]
    """Downloads one of the repository's small files."""


@dataclass(frozen=True)
class Changes:
    """What one upload does to a repository."""

    added: dict[str, Path | bytes]
    """Each new file's local path or content, by its path in the repository."""
    deleted: list[str]
    card: str
    """The path of the export's card in the repository."""


def require_no_other_model(repository: Repository, export: Export) -> None:
    """Raise InputError if the export would take the place of a model in another format. A GGUF never does."""
    if export.format == "gguf":
        return
    for held_format, file in _formats_held(repository).items():
        if held_format != export.format:
            raise InputError(
                f"{repository.name} holds a model in the format {held_format} ({file}), and transformers loads only "
                f"one model from a repository. Push {export.format} to another repository, or delete that model there "
                "first."
            )


def plan_changes(repository: Repository, export: Export, folder: Path) -> Changes:
    """Return the files to add and to delete in order to put the export in `folder` into the repository.

    The only files deleted are leftover shards and tokenizer files of a model in the same format, which is replaced.
    """
    require_no_other_model(repository, export)
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    if export.format == "gguf":
        return _plan_gguf_changes(repository, (export.quantization or DEFAULT_QUANTIZATION).upper(), files)
    card_path = _card_path(repository, export.format, quantization=None)
    added: dict[str, Path | bytes] = {card_path if name == CARD else name: file for name, file in files.items()}
    deleted = []
    if export.format in _formats_held(repository):
        others = sorted(repository.files - added.keys())
        deleted = [
            name for name in others if _SAFETENSORS_FILE.fullmatch(name) or _OPTIONAL_TOKENIZER_FILE.fullmatch(name)
        ]
    return Changes(added, deleted, card_path)


def _plan_gguf_changes(repository: Repository, quantization: str, files: dict[str, Path]) -> Changes:
    """Return the changes that add a GGUF export, or replace an earlier one of the same quantization.

    The files keep their names if those are free or already belong to this quantization. Otherwise the quantization is
    added to each name, and the Modelfile and the card are rewritten to refer to the new names.
    """
    card_path = _card_path(repository, quantization, quantization)
    labelled_names = {name: _with_label(name, quantization) for name in files}
    was_labelled_before = labelled_names[GGUF_FILE] in repository.files
    names_are_free = repository.files.isdisjoint(files.keys() - {CARD})
    keeps_names = not was_labelled_before and (names_are_free or _is_our_card(repository, card_path, quantization))
    added: dict[str, Path | bytes] = {}
    for name, file in files.items():
        path = name if keeps_names else labelled_names[name]
        if name == CARD:
            path = card_path
        added[path] = file if keeps_names else _with_new_file_names(name, file, labelled_names)
    return Changes(added, [], card_path)


def _with_new_file_names(name: str, file: Path, new_names: dict[str, str]) -> Path | bytes:
    """Return the Modelfile's or the card's content with the export's files renamed in it; any other file unchanged."""
    if name == MODELFILE:
        return file.read_bytes().replace(GGUF_FILE.encode(), new_names[GGUF_FILE].encode(), 1)
    if name == CARD:
        card = file.read_bytes().decode()
        for old_name, new_name in new_names.items():
            card = card.replace(f"FOLDER/{old_name}", f"FOLDER/{new_name}")
        return card.encode()
    return file


def _with_label(name: str, label: str) -> str:
    """Add a label to a file's name before its extension: `model.gguf` becomes `model-Q8_0.gguf`."""
    path = PurePosixPath(name)
    return str(path.with_stem(f"{path.stem}-{label}"))


def _card_path(repository: Repository, label: str, quantization: str | None) -> str:
    """Return where an export's card goes: README.md, or a labelled name if README.md is about something else."""
    labelled_path = _with_label(CARD, label)
    is_first_card = repository.files.isdisjoint({CARD, labelled_path})
    if is_first_card or _is_our_card(repository, CARD, quantization):
        return CARD
    return labelled_path


def _is_our_card(repository: Repository, path: str, quantization: str | None) -> bool:
    """Return whether a file is a card of ours for a GGUF of this quantization, or with None, for any other format."""
    if path not in repository.files:
        return False
    format_row = _CARD_FORMAT_ROW.search(repository.read_text(path))
    return format_row is not None and format_row["quantization"] == quantization


def _formats_held(repository: Repository) -> dict[str, str]:
    """Return the formats that transformers or peft would load from a repository, each with one of its files."""
    held = {}
    if ADAPTER_CONFIG in repository.files:
        held["adapter"] = ADAPTER_CONFIG
    weights = [name for name in repository.files if _SAFETENSORS_FILE.fullmatch(name) or _PICKLE_FILE.fullmatch(name)]
    if weights:
        held[_format_of_whole_model(repository)] = min(weights)
    return held


def _format_of_whole_model(repository: Repository) -> str:
    """Return the format of a repository's model by its config: `hf`, one of ours, or another tool's `quant_method`."""
    try:
        config = json.loads(repository.read_text("config.json")) if "config.json" in repository.files else {}
    except ValueError:
        config = {}
    quantization_config = config.get("quantization_config") if isinstance(config, dict) else None
    if not isinstance(quantization_config, dict):
        return "hf"
    for name, export_format in FORMATS.items():
        if isinstance(export_format, CompressedFormat) and export_format.is_described_by(quantization_config):
            return name
    return str(quantization_config.get("quant_method"))
