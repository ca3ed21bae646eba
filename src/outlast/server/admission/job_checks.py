"""A submitted job is data: the settings and paths that a user who is not trusted may give.

Everything here is a list of what is allowed, so a setting that is added later is refused until it is listed.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from outlast.errors import InputError
from outlast.job.loader import validate_job
from outlast.job.paths import Kind, map_paths
from outlast.job.settings.job import Job
from outlast.job.settings.section import Section
from outlast.job.uploads import UPLOAD, is_allowed, is_inner_path, without_split
from outlast.job.yaml_files import MAX_DEPTH
from outlast.server.admission.run_ids import as_first_named
from outlast.server.protocol import RefusedError, is_run_id
from outlast.server.rules import Rules
from outlast.storage.records import Json

MOST_JOB_BYTES = 128 * 1024
MOST_EVALS_AND_EXPORTS = 32
MOST_RANKS = 100_000

_EVAL = "type every limit batch_size precision baseline timeout"
_OPEN_SETTINGS = {
    "Job": "name seed model data train params checkpoint evals best exports budget compute trackers",
    "Model": "pretrained architecture tokenizer revision quantize lora add_tokens",
    "OwnTokenizer": "vocab_size",
    "Lora": "rank alpha targets dropout dora tokens",
    "Data": """train validation columns format system template_kwargs seq_len shuffle chat_template on_bad_row
        skip_steps ignore header spellings encoding window truncate""",
    "Source": "path weight columns format encoding",
    "Train": """objective duration batch_size lr precision optimizer betas eps momentum weight_decay clip_norm warmup
        schedule final_lr_ratio micro_batch_tokens activation_checkpointing kernels deterministic on_spike beta
        label_smoothing teacher kd_ratio temperature rewards generations max_new_tokens top_p top_k skip_truncated""",
    "Reward": "match weight name",
    "Retention": "every keep_last keep_best keep_every",
    "LossEval": f"{_EVAL} data",
    "IclEval": f"""{_EVAL} dataset_uri icl_task_type label num_fewshot prompt_string example_delimiter
        continuation_delimiter question_prelimiter strip_dataset fewshot_random_seed has_categories max_seq_len
        cot_delimiter early_stopping_criteria do_normalization generation_kwargs metric_names""",
    "GauntletEval": f"{_EVAL} tasks gauntlet data_root",
    "GenerateEval": f"{_EVAL} data prompts match max_new_tokens rewards samples temperature top_p top_k",
    "Pattern": "regex",
    "HarnessEval": f"{_EVAL} tasks num_fewshot chat_template",
    "Best": "metric mode patience",
    "Export": "format dtype quantization group_size calibration max_drop timeout",
    "MaxDrop": "metric relative",
    "Budget": "time",
    "Compute": "ranks",
}
_CODE = ("PythonEval", "CommandEval", "Function")
_GENERATION = """max_new_tokens min_new_tokens do_sample temperature top_k top_p min_p typical_p num_beams
    length_penalty repetition_penalty no_repeat_ngram_size use_cache eos_token_id pad_token_id"""
# With no slash in it, a word can still choose one of these, which load code or further files.
_LOADERS = re.compile(r"auto_map|implementation|quantization|custom_|kernel_config|transformers_weights|_files?$")
_TEXTS = re.compile(r"_?name_or_path|chat_template|added_tokens_decoder|response_\w+|\w+_tokens?")


def forbidden(key: str, cause: str) -> RefusedError:
    return RefusedError(403, f"{key}: {cause}, or ask the administrator to mark you trusted.", key)


def checked_job(tree: Json, rules: Rules) -> tuple[Job, Json]:
    """The job, and the form of it that is stored: only what was given, with its name and ranks settled."""
    if _depth(tree) >= MAX_DEPTH or len(text := json.dumps(tree)) > MOST_JOB_BYTES:
        raise InputError(f"A job is limited to {MOST_JOB_BYTES // 1024} KiB and {MAX_DEPTH} levels.")
    try:
        json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False).encode()
        job = validate_job(tree, {})
    except InputError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"The job holds a value that cannot be used ({type(error).__name__}).") from None
    if not job.budget.time:
        fix = "Add, for example, budget.time=30min."
        raise InputError(f"A submitted job needs a budget to reserve. {fix}", "budget.time")
    stored = job.model_dump(mode="json", exclude_unset=True) | {"name": job.name}
    choices = (job.compute.ranks, rules.settings.get("compute", {}).get("ranks"), 1)
    ranks = next(choice for choice in choices if isinstance(choice, int))
    if ranks > MOST_RANKS:
        raise InputError(f"compute.ranks: no server runs more than {MOST_RANKS:,}. Ask for fewer.", "compute.ranks")
    # A default that is written out must not undo the administrator's choice.
    own = job.model_dump(mode="json", include={"compute", "trackers"}, exclude_defaults=True)
    return job, stored | {"compute": own.get("compute", {}) | {"ranks": ranks}, "trackers": own.get("trackers", {})}


def run_id_of(user_id: int, stored: Json, files: Mapping[str, str]) -> str:
    """The same for the same user, settings and content, however the settings were spelt."""
    settings = Job.model_validate(stored).model_dump(mode="json", exclude_defaults=True)
    settings = as_first_named(settings, stored)
    return "r-" + hashlib.sha256(json.dumps([user_id, settings, files], sort_keys=True).encode()).hexdigest()[:16]


def check_settings(job: Job) -> None:
    for key, section, name in _chosen(job, ""):
        if type(section).__name__ in _CODE or name == "function" or key in ("entrypoint", "model.trust_remote_code"):
            raise forbidden(key.removesuffix(".type"), "a submitted job cannot run code. Remove it")
        if name not in _OPEN_SETTINGS.get(type(section).__name__, "").split():
            raise forbidden(key, "a submitted job cannot choose this. Remove it")
        # Final evals and exports hold slots and are not charged.
        if name == "timeout" and getattr(section, name).amount > (most := _default(section, name)).amount:
            raise forbidden(key, f"the limit here is {most}. Lower it")
        if name == "generation_kwargs":
            check_generation(getattr(section, name), key)
    if len(job.evals) + len(job.exports) > MOST_EVALS_AND_EXPORTS:
        raise forbidden("evals", f"the limit here is {MOST_EVALS_AND_EXPORTS} evals and exports. Remove some")
    if job.model and job.model.architecture:
        check_config(job.model.architecture, "model.architecture", "the config")


def check_generation(settings: Any, key: str) -> None:
    for name in settings if isinstance(settings, dict) else ():
        if name not in _GENERATION.split():
            raise forbidden(key, f"generation_kwargs.{name} is not open to a submitted job. Remove it")


def check_config(tree: Any, key: str, source: str, name: str = "") -> None:
    """transformers takes paths and hub names from a config, and loads kernels by name. Words and numbers are safe."""
    is_path = isinstance(tree, str) and re.search(r"[/\\]|\.\.|^~", tree)
    if is_path or (tree and _LOADERS.search(name)):
        raise forbidden(key, f"{name} in {source} could load code or other files. Remove it")
    if isinstance(tree, dict):
        for inner, value in tree.items():
            if _LOADERS.search(inner) or not _TEXTS.fullmatch(inner):
                check_config(value, key, source, inner)
    for value in tree if isinstance(tree, list) else ():
        check_config(value, key, source, name)


def check_paths(
    job: Job, stored: Json, files: Mapping[str, str], rules: Rules, trusted: bool, owns: Callable[[str], bool]
) -> None:
    """Every path must lie in the upload, in a run of the user's own, or where the administrator allows."""

    def check(key: str, kind: Kind, path: str) -> str:
        is_harness = key.startswith("evals.") and job.evals[key.split(".")[1]].type == "harness"
        if is_harness and not trusted and not re.fullmatch(r"[\w-]+", path):
            raise forbidden(key, "a harness file can run code. Name one of the harness's own tasks")
        if path.startswith(UPLOAD):
            _check_uploaded(key, kind, path.removeprefix(UPLOAD), files, trusted)
        elif "://" in path and re.search(r"://[^/]*@|\?.*=", path):
            raise InputError(f"{key}: a URL must not hold credentials.", key)
        elif kind == "model" and is_run_id(path):
            if key.startswith("evals.") or not owns(path):
                raise InputError(f"{key}: you have no run {path} that can be used here. See outlast queue --all.", key)
        elif not trusted:
            name = without_split(path) if kind == "data" else path
            if key == "model.pretrained" and job.model and job.model.revision not in (None, "main"):
                name += "" if path.startswith("/") else f"@{job.model.revision}"
            if not is_allowed(name, rules.allowed) or ".." in path.split("/"):
                allowed = ", ".join(rules.allowed) or "only uploads"
                fix = "Ask the administrator to add it with outlast serve --allow."
                cause = f"{key}: {name} is not allowed on this server, which allows {allowed}."
                raise RefusedError(403, f"{cause} {fix}", key)
        return path

    map_paths(stored, check)


def _check_uploaded(key: str, kind: Kind, path: str, files: Mapping[str, str], trusted: bool) -> None:
    if not is_inner_path(path):
        raise InputError(f"{key}: {path!r:.200} leaves the upload. Use a relative path without `..`.", key)
    is_there = path in files or any(name.startswith(f"{path}/") for name in files)
    if trusted or is_there:
        return
    if kind == "data" and ":" in path:
        raise forbidden(key, "a dataset folder can name other files. Give its data files themselves")
    if kind != "data" or not re.search(r"[*?[]", path):
        raise InputError(f"{key}: {path} is not among the uploaded files.", key)


def _chosen(value: Any, key: str) -> Iterator[tuple[str, Section, str]]:
    """The dotted key, section and name of each setting that is not at its default. An eval's `type` comes first."""
    if isinstance(value, Section):
        for name in sorted(type(value).model_fields, key=lambda name: name != "type"):
            if getattr(value, name) != _default(value, name):
                yield f"{key}{name}", value, name
                yield from _chosen(getattr(value, name), f"{key}{name}.")
    elif isinstance(value, dict | list | tuple):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _chosen(item, f"{key}{place}.")


def _default(section: Section, name: str) -> Any:
    return type(section).model_fields[name].default


def _depth(tree: Any) -> int:
    level, depth = [tree], 0
    while level := [
        item
        for node in level
        if isinstance(node, dict | list)
        for item in (node.values() if type(node) is dict else node)
    ]:
        depth += 1
    return depth
