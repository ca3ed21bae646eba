"""Where an export's files go in a repository that may hold others, and which of those they replace.

A repository has room for one model that transformers or peft loads, and for one GGUF of each quantization.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from outlast.errors import InputError
from outlast.exports.formats import FORMATS
from outlast.exports.formats.compressed import Compressed
from outlast.exports.formats.gguf import FILE as GGUF_FILE
from outlast.job.settings.evals import Export
from outlast.models.hub.files import ADAPTER_CONFIG, MORE_TEMPLATES
from outlast.runs.layout import CARD

_MODELFILE = "Modelfile"
_SAFETENSORS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_PICKLES = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
# Left behind, these would be read together with the new tokenizer, or in place of its template.
_TOKENIZER = re.compile(
    rf"special_tokens_map\.json|added_tokens\.json|tokenizer\.model|chat_template\.json|{MORE_TEMPLATES}/[^/]+\.jinja"
)
_FORMAT_ROW = re.compile(r"^\| Format \| (?:GGUF, (?P<gguf>\w+)|transformers,|peft |compressed-tensors:)", re.MULTILINE)


@dataclass(frozen=True)
class Repository:
    name: str
    files: frozenset[str]
    read: Callable[[str], str]
    """The text of one of its small files."""


@dataclass(frozen=True)
class Changes:
    added: dict[str, Path | bytes]
    """By their paths in the repository."""
    deleted: list[str]
    card: str
    """The path of the export's card."""


def check_room(repository: Repository, export: Export) -> None:
    """Raises InputError if the export would take the place of a model in another format."""
    held = _formats_held(repository)
    other = next((each for each in held if each != export.format), None)
    if other and export.format != "gguf":
        raise InputError(
            f"{repository.name} holds a model in the format {other} ({held[other]}), and transformers loads only one "
            f"model from a repository. Push {export.format} to another repository, or delete that model there first."
        )


def changes_for(repository: Repository, export: Export, folder: Path) -> Changes:
    check_room(repository, export)
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    if export.format == "gguf":
        return _gguf_changes(repository, (export.quantization or "q8_0").upper(), files)
    card = _card_path(repository, export.format, quantization=None)
    added: dict[str, Path | bytes] = {card if name == CARD else name: file for name, file in files.items()}
    deleted = []
    if export.format in _formats_held(repository):
        stale = sorted(repository.files - added.keys())
        deleted = [name for name in stale if _SAFETENSORS.fullmatch(name) or _TOKENIZER.fullmatch(name)]
    return Changes(added, deleted, card)


def _gguf_changes(repository: Repository, quantization: str, files: dict[str, Path]) -> Changes:
    """The files keep their names where those are free or are this quantization's, and else its name is added."""
    card = _card_path(repository, quantization, quantization)
    marked = {name: _marked(name, quantization) for name in files}
    is_marked_already = marked[GGUF_FILE] in repository.files
    are_free = repository.files.isdisjoint(files.keys() - {CARD})
    keeps_names = not is_marked_already and (are_free or _is_card_of(repository, card, quantization))
    added: dict[str, Path | bytes] = {}
    for name, file in files.items():
        path = card if name == CARD else name if keeps_names else marked[name]
        added[path] = file
        if not keeps_names and name == _MODELFILE:
            added[path] = file.read_bytes().replace(GGUF_FILE.encode(), marked[GGUF_FILE].encode(), 1)
        if not keeps_names and name == CARD:
            added[path] = _with_names(file.read_bytes().decode(), marked).encode()
    return Changes(added, [], card)


def _with_names(card: str, names: dict[str, str]) -> str:
    for old, new in names.items():
        card = card.replace(f"FOLDER/{old}", f"FOLDER/{new}")
    return card


def _marked(name: str, label: str) -> str:
    path = PurePosixPath(name)
    return str(path.with_stem(f"{path.stem}-{label}"))


def _card_path(repository: Repository, label: str, quantization: str | None) -> str:
    """A README.md that somebody else wrote, or that describes other files, stays."""
    is_free = repository.files.isdisjoint({CARD, _marked(CARD, label)})
    return CARD if is_free or _is_card_of(repository, CARD, quantization) else _marked(CARD, label)


def _is_card_of(repository: Repository, path: str, quantization: str | None) -> bool:
    """Whether that file is our card of a GGUF of that quantization, or with None, of any other format."""
    row = _FORMAT_ROW.search(repository.read(path)) if path in repository.files else None
    return row is not None and row["gguf"] == quantization


def _formats_held(repository: Repository) -> dict[str, str]:
    """The formats that transformers or peft would load from the repository, each with one of its files."""
    held = {"adapter": ADAPTER_CONFIG} if ADAPTER_CONFIG in repository.files else {}
    weights = [name for name in repository.files if _SAFETENSORS.fullmatch(name) or _PICKLES.fullmatch(name)]
    if weights:
        held[_whole_format(repository)] = min(weights)
    return held


def _whole_format(repository: Repository) -> str:
    try:
        config = json.loads(repository.read("config.json")) if "config.json" in repository.files else {}
    except ValueError:
        config = {}
    settings = config.get("quantization_config") if isinstance(config, dict) else None
    if not isinstance(settings, dict):
        return "hf"
    ours = (name for name, kind in FORMATS.items() if isinstance(kind, Compressed) and kind.is_described_by(settings))
    return next(ours, str(settings.get("quant_method")))
