"""Checks of a submitted job's settings and paths. The job of a user who is not trusted must be data, never code.

Everything here is a list of what is allowed, so a setting that is added later is refused until it is listed.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from outlast.errors import InputError
from outlast.job.loader import validate_job
from outlast.job.paths import PathKind, map_paths
from outlast.job.settings.job import Job
from outlast.job.settings.section import Section
from outlast.job.uploads import UPLOAD_PREFIX, is_allowed, is_inner_path, without_split
from outlast.job.yaml_files import MAX_DEPTH
from outlast.server.admission.run_ids import with_first_release_defaults
from outlast.server.config import ServerConfig
from outlast.server.protocol import RefusedError, is_run_id
from outlast.storage.records import Json

MAX_JOB_BYTES = 128 * 1024
MAX_EVALS_AND_EXPORTS = 32
MAX_RANKS = 100_000

_ANY_EVAL = "type every limit batch_size precision baseline timeout"
_OPEN_SETTINGS = {
    "Job": "name seed model data train params checkpoint evals drift best exports budget compute trackers",
    "Model": "pretrained architecture tokenizer revision quantize lora add_tokens",
    "OwnTokenizer": "vocab_size",
    "Lora": "rank alpha targets dropout dora tokens",
    "Data": """train validation columns format system template_kwargs seq_len shuffle chat_template on_bad_row
        skip_steps ignore header spellings encoding window truncate test stratify""",
    "Source": "path weight columns format encoding",
    "Train": """objective duration batch_size lr precision optimizer betas eps momentum weight_decay clip_norm warmup
        schedule final_lr_ratio micro_batch_tokens activation_checkpointing kernels deterministic on_spike beta
        label_smoothing teacher kd_ratio temperature rewards generations max_new_tokens top_p top_k skip_truncated
        lr_multiplier""",
    "Reward": "match weight name",
    "Retention": "every keep_last keep_best keep_every",
    "LossEval": f"{_ANY_EVAL} data split",
    "IclEval": f"""{_ANY_EVAL} dataset_uri icl_task_type label num_fewshot prompt_string example_delimiter
        continuation_delimiter question_prelimiter strip_dataset fewshot_random_seed has_categories max_seq_len
        cot_delimiter early_stopping_criteria do_normalization generation_kwargs metric_names""",
    "GauntletEval": f"{_ANY_EVAL} tasks gauntlet data_root",
    "GenerateEval": f"""{_ANY_EVAL} data split prompts match schema max_new_tokens rewards samples temperature top_p
        top_k""",
    "DriftEval": f"{_ANY_EVAL} prompts",
    "Pattern": "regex",
    "HarnessEval": f"{_ANY_EVAL} tasks num_fewshot chat_template",
    "Best": "metric mode patience",
    "Export": "format dtype quantization group_size calibration max_drop timeout",
    "MaxDrop": "metric relative",
    "Budget": "time",
    "Compute": "ranks",
}
"""The settings that any user may give, by the name of their section's class."""
_SECTIONS_THAT_RUN_CODE = ("PythonEval", "CommandEval", "Function")
_OPEN_GENERATION_KWARGS = """max_new_tokens min_new_tokens do_sample temperature top_k top_p min_p typical_p num_beams
    length_penalty repetition_penalty no_repeat_ngram_size use_cache eos_token_id pad_token_id"""
# In a model's config, these keys make transformers load code or further files, even if their value is a plain word.
_LOADER_KEYS = re.compile(r"auto_map|implementation|quantization|custom_|kernel_config|transformers_weights|_files?$")
# These keys hold text that is never opened as a path, so a slash in it is harmless.
_TEXT_KEYS = re.compile(r"_?name_or_path|chat_template|added_tokens_decoder|response_\w+|\w+_tokens?")
_LOOKS_LIKE_PATH = re.compile(r"[/\\]|\.\.|^~")
_URL_WITH_CREDENTIALS = re.compile(r"://[^/]*@|\?.*=")


def needs_trust(key: str, cause: str) -> RefusedError:
    """Return the refusal of a setting that only a trusted user may give. `cause` ends with what to do instead."""
    return RefusedError(403, f"{key}: {cause}, or ask the administrator to mark you trusted.", key)


def parse_job(submitted: Json, server_config: ServerConfig) -> tuple[Job, Json]:
    """Validate a submitted job, and return it with the JSON that the database stores for it.

    The stored form has only the settings that the user gave, together with the job's name and its number of ranks.
    """
    job = _validate(submitted)
    if not job.budget.time:
        fix = "Add, for example, budget.time=30min."
        raise InputError(f"A submitted job needs a budget to reserve. {fix}", "budget.time")
    ranks = _choose_ranks(job, server_config)
    if ranks > MAX_RANKS:
        raise InputError(f"compute.ranks: no server runs more than {MAX_RANKS:,}. Ask for fewer.", "compute.ranks")
    stored_job = job.model_dump(mode="json", exclude_unset=True)
    stored_job["name"] = job.name
    # A default that the user has written out must not undo the administrator's choice.
    changed = job.model_dump(mode="json", include={"compute", "trackers"}, exclude_defaults=True)
    stored_job["compute"] = changed.get("compute", {}) | {"ranks": ranks}
    stored_job["trackers"] = changed.get("trackers", {})
    return job, stored_job


def _validate(submitted: Json) -> Job:
    """Return the `Job` for a request's JSON. Raise InputError if the JSON is too large, or could not be stored."""
    if _nesting_depth(submitted) >= MAX_DEPTH or len(json.dumps(submitted)) > MAX_JOB_BYTES:
        raise InputError(f"A job is limited to {MAX_JOB_BYTES // 1024} KiB and {MAX_DEPTH} levels.")
    try:
        # This raises for NaN, infinity and lone surrogates, which a request's JSON can smuggle in.
        json.dumps(json.loads(json.dumps(submitted)), ensure_ascii=False, allow_nan=False).encode()
        return validate_job(submitted, {})
    except InputError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"The job holds a value that cannot be used ({type(error).__name__}).") from None


def _choose_ranks(job: Job, server_config: ServerConfig) -> int:
    """Return the job's number of ranks if it gives one, or else the administrator's, or else 1."""
    for ranks in (job.compute.ranks, server_config.settings.get("compute", {}).get("ranks")):
        if isinstance(ranks, int):
            return ranks
    return 1


def run_id_of(user_id: int, stored_job: Json, hash_by_name: Mapping[str, str]) -> str:
    """Return the id of a job's run: a hash of the user, the files' contents and the settings, however spelt."""
    non_defaults = Job.model_validate(stored_job).model_dump(mode="json", exclude_defaults=True)
    settings = with_first_release_defaults(non_defaults, stored_job)
    identity = json.dumps([user_id, settings, hash_by_name], sort_keys=True)
    for name, spec in sorted(non_defaults.get("evals", {}).items()):
        if (
            "schema" in spec
        ):  # The order of a schema's keys is that of the answers' keys, so it must not be sorted away.
            identity += json.dumps([name, spec["schema"]])
    return "r-" + hashlib.sha256(identity.encode()).hexdigest()[:16]


def check_settings(job: Job) -> None:
    """Refuse a job that changes any setting which is not open to a user who is not trusted."""
    for key, section, name in _changed_settings(job, ""):
        section_class = type(section).__name__
        names_code = name == "function" or key in ("entrypoint", "model.trust_remote_code")
        if names_code or section_class in _SECTIONS_THAT_RUN_CODE:
            raise needs_trust(key.removesuffix(".type"), "a submitted job cannot run code. Remove it")
        if name not in _OPEN_SETTINGS.get(section_class, "").split():
            raise needs_trust(key, "a submitted job cannot choose this. Remove it")
        if name == "timeout":
            # Final evals and exports hold slots and are not charged, so their time must have a limit.
            longest = _default_of(section, name)
            if getattr(section, name).amount > longest.amount:
                raise needs_trust(key, f"the limit here is {longest}. Lower it")
        if name == "generation_kwargs":
            check_generation_kwargs(getattr(section, name), key)
    if len(job.evals) + len(job.exports) > MAX_EVALS_AND_EXPORTS:
        raise needs_trust("evals", f"the limit here is {MAX_EVALS_AND_EXPORTS} evals and exports. Remove some")
    if job.model and job.model.architecture:
        check_config(job.model.architecture, "model.architecture", "the config")


def check_generation_kwargs(kwargs: object, key: str) -> None:
    """Refuse any argument for transformers' `generate` that is not a plain option of sampling."""
    if not isinstance(kwargs, dict):
        return
    for name in kwargs:
        if name not in _OPEN_GENERATION_KWARGS.split():
            raise needs_trust(key, f"generation_kwargs.{name} is not open to a submitted job. Remove it")


def check_config(value: object, key: str, source: str, config_key: str = "") -> None:
    """Refuse a model's config if anything in it, at any depth, could make transformers load code or other files.

    transformers takes paths and hub names from a config, and loads kernels by name. Other words and numbers are safe.
    `value` is what the config holds under `config_key`. `key` and `source` say where the config came from.
    """
    is_path = isinstance(value, str) and _LOOKS_LIKE_PATH.search(value)
    if is_path or (value and _LOADER_KEYS.search(config_key)):
        raise needs_trust(key, f"{config_key} in {source} could load code or other files. Remove it")
    if isinstance(value, dict):
        for inner_key, inner_value in value.items():
            if _LOADER_KEYS.search(inner_key) or not _TEXT_KEYS.fullmatch(inner_key):
                check_config(inner_value, key, source, inner_key)
    elif isinstance(value, list):
        for item in value:
            check_config(item, key, source, config_key)


def check_paths(
    job: Job,
    stored_job: Json,
    hash_by_name: Mapping[str, str],
    server_config: ServerConfig,
    trusted: bool,
    may_use_run: Callable[[str], bool],
) -> None:
    """Refuse a job unless each of its paths lies in its upload, in a run of the user's, or in an allowed place."""

    def check(key: str, kind: PathKind, path: str) -> str:
        is_harness_task = key.startswith("evals.") and job.evals[key.split(".")[1]].type == "harness"
        if is_harness_task and not trusted and not re.fullmatch(r"[\w-]+", path):
            raise needs_trust(key, "a harness file can run code. Name one of the harness's own tasks")
        if path.startswith(UPLOAD_PREFIX):
            _check_uploaded_path(key, kind, path.removeprefix(UPLOAD_PREFIX), hash_by_name, trusted)
        elif "://" in path and _URL_WITH_CREDENTIALS.search(path):
            raise InputError(f"{key}: a URL must not hold credentials.", key)
        elif kind == "model" and is_run_id(path):
            if key.startswith("evals.") or not may_use_run(path):
                raise InputError(f"{key}: you have no run {path} that can be used here. See outlast queue --all.", key)
        elif not trusted:
            _check_allowed_path(job, key, kind, path, server_config)
        return path

    map_paths(stored_job, check)


def _check_allowed_path(job: Job, key: str, kind: PathKind, path: str, server_config: ServerConfig) -> None:
    """Refuse a path, URL or hub name that the administrator has not allowed.

    A hub model at a revision other than `main` must be allowed as `NAME@REVISION`.
    """
    name = without_split(path) if kind == "data" else path
    revision = job.model.revision if job.model else None
    if key == "model.pretrained" and revision not in (None, "main") and not path.startswith("/"):
        name += f"@{revision}"
    if not is_allowed(name, server_config.allowed) or ".." in path.split("/"):
        allowed = ", ".join(server_config.allowed) or "only uploads"
        cause = f"{key}: {name} is not allowed on this server, which allows {allowed}."
        raise RefusedError(403, f"{cause} Ask the administrator to add it with outlast serve --allow.", key)


def _check_uploaded_path(key: str, kind: PathKind, path: str, hash_by_name: Mapping[str, str], trusted: bool) -> None:
    """Refuse an `upload://` path that leaves the upload.

    For a user who is not trusted, the path must also be an uploaded file, an uploaded folder, or a glob of data files.
    """
    if not is_inner_path(path):
        raise InputError(f"{key}: {path!r:.200} leaves the upload. Use a relative path without `..`.", key)
    is_uploaded = path in hash_by_name or any(name.startswith(f"{path}/") for name in hash_by_name)
    if trusted or is_uploaded:
        return
    if kind == "data" and ":" in path:
        raise needs_trust(key, "a dataset folder can name other files. Give its data files themselves")
    is_data_glob = kind == "data" and re.search(r"[*?[]", path)
    if not is_data_glob:
        raise InputError(f"{key}: {path} is not among the uploaded files.", key)


def _changed_settings(value: object, prefix: str) -> Iterator[tuple[str, Section, str]]:
    """Yield the dotted key, the section and the field's name of each setting under `value` that is not at its default.

    A section's `type` comes first, so that an eval which runs code is refused as a whole.
    """
    if isinstance(value, Section):
        for name in sorted(type(value).model_fields, key=lambda name: name != "type"):
            setting = getattr(value, name)
            if setting != _default_of(value, name):
                yield f"{prefix}{name}", value, name
                yield from _changed_settings(setting, f"{prefix}{name}.")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _changed_settings(item, f"{prefix}{name}.")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _changed_settings(item, f"{prefix}{index}.")


def _default_of(section: Section, name: str) -> Any:
    return type(section).model_fields[name].default


def _nesting_depth(tree: Json) -> int:
    """Return how many levels of values lie under `tree`. It does not recurse, so no input can overflow the stack."""
    depth = 0
    level: list[object] = [tree]
    while True:
        next_level: list[object] = []
        for node in level:
            if isinstance(node, dict):
                next_level.extend(node.values())
            elif isinstance(node, list):
                next_level.extend(node)
        if not next_level:
            return depth
        level = next_level
        depth += 1
