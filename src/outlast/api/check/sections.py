"""The wording of `check`'s report: titled sections of labelled lines, and the examples.

Users' text only ever goes into a rich `Text`, so it is never read as markup.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from outlast.storage.records import Json
from outlast.text import counted, escape_invisible

LEARNED_STYLE = "bold green"
_BAR_WIDTH = 36
_SHOWN_CHARACTERS = 500
"""How much an example shows of one stretch of text that is all learned, or all not learned."""
_ROW_NOUNS = {"text": "document", "supervised": "row", "preference": "pair"}
_FORMAT_NOUNS = {"text": "text document", "token shard": "token shard"}

Line = tuple[str, str | Text]
"""A label and its value."""


class Section(NamedTuple):
    """A titled table, whose lines are each a label and a value."""

    title: str
    lines: list[tuple[str, Text]]


class ExampleSide(NamedTuple):
    """One token sequence of an example. A preference pair has two, and any other example one."""

    caption: str
    body: Text


class Example(NamedTuple):
    """A training example as the model sees it. `place` is its file and line."""

    place: Text
    sides: list[ExampleSide]


def report_parts(report: Json, in_colour: bool) -> list[Section | Example]:
    """Return the report's sections and examples in order. Without colour, brackets mark the learned tokens."""
    job = report["job"]
    parts: list[Section | Example] = [_section("Model" if job["model"] else "Your own loop", _model_lines(report))]
    if data := report.get("data"):
        seq_len = job["data"]["seq_len"]
        parts.append(_section("Data", _data_lines(data, job["data"])))
        parts.append(_section(f"Tokens in a {_ROW_NOUNS[data['kind']]}", _length_lines(data, seq_len)))
        parts.append(_section("Faults looked for", _fault_lines(data, seq_len)))
        parts.extend(_example(sample, in_colour) for sample in data["samples"])
        parts.append(_section("Training", _training_lines(report)))
    parts.append(_section("Evals and exports", _eval_and_export_lines(job)))
    return [part for part in parts if isinstance(part, Example) or part.lines]


def verdict(report: Json) -> str:
    """Return the report's last sentence, which counts its warnings."""
    count = len(report["warnings"])
    return f"No errors, {counted(count, 'warning')}." if count else "No errors, no warnings."


def shown_text(text: str) -> Text:
    """Return users' text with invisible characters spelt out, and with paths relative to the working directory."""
    return Text(escape_invisible(text.replace(f"{Path.cwd()}/", ""), but="\n"))


def _section(title: str, lines: Iterator[Line]) -> Section:
    return Section(title, [(label, shown_text(value) if isinstance(value, str) else value) for label, value in lines])


def _share_text(part: int, whole: int) -> str:
    if 0 < part < whole / 1000:
        return "under 0.1%"
    return f"{part / max(whole, 1):.1%}"


def _model_lines(report: Json) -> Iterator[Line]:
    """Yield what the run starts from and which parameters it trains, or for a user's loop its entrypoint."""
    job = report["job"]
    model = job["model"]
    if parent := report.get("parent"):
        yield "branch of", f"{parent['run']} at step {parent['step']:,}"
    if not model:
        yield "entrypoint", f"{job['entrypoint']}, which imports"
        yield "params", ", ".join(f"{name}={value}" for name, value in job["params"].items()) or "none"
        return
    revision = f" at {report['model_revision'][:10]}" if report["model_revision"] else ""
    yield "start", f"{model['pretrained'] or 'random weights'}{revision} ({report['model_type']})"
    yield "parameters", f"{report['parameters']:,}"
    lora = model["lora"]
    if not lora:
        yield "trained", "all" if job["data"]["train"] else "none: the job has no data.train"
        return
    method = "DoRA" if lora["dora"] else "LoRA"
    if model["quantize"]:
        method = f"4-bit base, {method}"
    targets = ", ".join(lora["targets"] or ["the hidden layers"])
    share = _share_text(report["trained_parameters"], report["parameters"])
    yield "trained", f"{report['trained_parameters']:,} ({share}): {method} of rank {lora['rank']} on {targets}"


def _data_lines(data: Json, settings: Json) -> Iterator[Line]:
    """Yield each source, the sizes of the split, and for conversations the learned share and the chat template."""
    weights = [source["weight"] or 0 for source in settings["train"]]
    for source, weight in zip(data["sources"], weights, strict=True):
        yield from _source_lines(source, weight / sum(weights) if weight else None)
    noun = "window" if data["kind"] == "text" else "example"
    for name in ("train", "validation", "test") if data["test"] else ("train", "validation"):
        split = data[name]
        yield name, f"{counted(split['examples'], noun)}, {split['tokens']:,} tokens" if split else "none"
    if data["kind"] == "text":
        return
    learned_tokens = data["truncation"]["learned_tokens"] - data["truncation"]["learned_tokens_lost"]
    source_tokens = data["train"]["tokens"]
    for name in ("validation", "test"):
        if data[name] and not isinstance(settings[name], list):  # held out of the same files
            source_tokens += data[name]["tokens"]
    yield "learned", f"{min(learned_tokens / source_tokens, 1):.0%} of the tokens"
    yield "chat template", f"{data['chat_template']}; stops at {' or '.join(data['stop_tokens'])}"


def _source_lines(source: Json, share_of_mix: float | None) -> Iterator[Line]:
    """Yield one training source's path, its rows by dataset format, and the columns that the model does not see."""
    heading = source["path"]
    if source["files"] > 1:
        heading += f" ({source['files']:,} files)"
    if share_of_mix:
        heading += f", {share_of_mix:.0%} of the examples"
    yield "source", heading
    counts = [counted(rows, _FORMAT_NOUNS.get(name, f"{name} row")) for name, rows in source["shapes"].items()]
    yield "", f"{', '.join(counts)}; {source['tokens']:,} tokens"
    if source["sequences"] > source["rows"]:
        yield "", f"as {source['sequences']:,} sequences, since the template changes replies once they are history"
    if source["unused_columns"]:
        yield "unused columns", ", ".join(source["unused_columns"])


def _length_lines(data: Json, seq_len: int) -> Iterator[Line]:
    """Yield a histogram of the rows' lengths in tokens, and their quantiles. Fewer than two rows give nothing."""
    lengths = data["lengths"]
    if not lengths or sum(bucket["rows"] for bucket in lengths["histogram"]) < 2:
        return
    tallest = max(bucket["rows"] for bucket in lengths["histogram"])
    width = len(f"{lengths['max']:,}")
    for bucket in lengths["histogram"]:
        is_cut = bucket["from"] > seq_len and data["kind"] != "text"
        bar = "█" * round(_BAR_WIDTH * bucket["rows"] / tallest)
        if bucket["rows"] and not bar:
            bar = "▏"
        line = Text.assemble((bar, "yellow" if is_cut else "cyan"), f" {bucket['rows']:,}")
        if is_cut:
            line.append("  over seq_len", "yellow")
        yield f"{bucket['from']:>{width},} to {bucket['to']:>{width},}", line
    yield "", "median {median:,}, 90% within {p90:,}, 99% within {p99:,}, longest {max:,}".format(**lengths)


def _fault_lines(data: Json, seq_len: int) -> Iterator[Line]:
    """Yield a line for each kind of fault in the data: bad rows, truncation, duplicates, and leaks into evals."""
    bad_rows = sum(source["bad_rows"]["count"] for source in data["sources"])
    first_bad_rows = [row for source in data["sources"] for row in source["bad_rows"]["first"]]
    yield "bad rows", _fault(f"{bad_rows:,} skipped", first_bad_rows[:3]) if bad_rows else "none"
    yield "truncation", _truncation_text(data, seq_len)
    if data["lengths"]:
        duplicates = data["duplicates"]
        problem = f"{counted(duplicates['count'], _ROW_NOUNS[data['kind']])} seen before"
        yield "duplicates", _fault(problem, _matching_rows(duplicates)) if duplicates["count"] else "none"
    for overlap in data["shared"]:
        ending = f"of {overlap['rows']:,} also in the training data"
        if not overlap["complete"]:
            ending += " (a sample of it)"
        if overlap["shared"]:
            yield overlap["name"], _fault(f"{overlap['shared']:,} {ending}", _matching_rows(overlap))
        else:
            yield overlap["name"], f"none {ending}"


def _truncation_text(data: Json, seq_len: int) -> str | Text:
    """Return how many rows `data.seq_len` cuts or drops, and the share of the learned tokens that this loses."""
    truncation = data["truncation"]
    if not truncation["shortened"] and not truncation["dropped"]:
        reason = "text is split into windows of" if data["kind"] == "text" else "all fit seq_len"
        return f"none: {reason} {seq_len:,}"
    shortened = counted(truncation["shortened"], _ROW_NOUNS[data["kind"]])
    lost = _share_text(truncation["learned_tokens_lost"], truncation["learned_tokens"])
    problem = (
        f"at seq_len {seq_len:,}, {shortened} cut and {truncation['dropped']:,} left out, "
        f"losing {lost} of the learned tokens"
    )
    return _fault(problem, [f"{place} is left out" for place in truncation["first_dropped"]])


def _fault(problem: str, examples: list[str]) -> Text:
    """Return a highlighted problem, with its examples indented below it."""
    return Text("\n").join([Text(problem, "yellow"), *(shown_text(f"  {example}") for example in examples)])


def _matching_rows(finding: Json) -> list[str]:
    return [f"{pair['row']} matches {pair['same_as']}" for pair in finding["first"]]


def _example(sample: Json, in_colour: bool) -> Example:
    """Return one sampled example. The rejected side of a preference pair does not repeat the prompt."""
    if len(sample["rows"]) == 1:
        (row,) = sample["rows"]
        return Example(shown_text(sample["place"]), [_example_side("", row, row["pieces"], in_colour)])
    chosen, rejected = sample["rows"]
    prompt, *rest = rejected["pieces"]
    if prompt["text"] == chosen["pieces"][0]["text"]:
        prompt = prompt | {"text": "[the same prompt] "}
    sides = [
        _example_side("chosen: ", chosen, chosen["pieces"], in_colour),
        _example_side("rejected: ", rejected, [prompt, *rest], in_colour),
    ]
    return Example(shown_text(sample["place"]), sides)


def _example_side(label: str, row: Json, pieces: list[Json], in_colour: bool) -> ExampleSide:
    """Return a sequence's token counts, and its text with the learned pieces marked and long pieces shortened."""
    body = Text()
    for piece in pieces:
        text = piece["text"]
        hidden = len(text) - _SHOWN_CHARACTERS
        if hidden > 100:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [… {hidden:,} characters …] {text[-half:]}"
        if piece["learned"] and not in_colour:
            text = f"⟦{text}⟧"
        body.append(escape_invisible(text, but="\n"), LEARNED_STYLE if piece["learned"] else "")
    return ExampleSide(f"{label}{len(row['tokens']):,} tokens, {sum(row['learned']):,} learned", body)


def _training_lines(report: Json) -> Iterator[Line]:
    """Yield the training settings, marking those that were left to their defaults, and then the plan for a machine."""
    train = report["job"]["train"]

    def setting(key: str, text: str) -> Text:
        marker = "  (default)" if f"train.{key}" in report["defaults"] else ""
        return shown_text(text).append(marker, "dim")

    teacher = f" from {train['teacher']}" if train["teacher"] else ""
    yield "objective", setting("objective", train["objective"] + teacher)
    steps = counted(report["steps"], "step") if "steps" in report else "the steps are counted when the run starts"
    duration = steps if train["duration"].endswith("steps") else f"{train['duration']}: {steps}"
    yield "duration", setting("duration", duration)
    yield "batch size", setting("batch_size", f"{train['batch_size']:,}")
    lr = train["lr"]
    yield "learning rate", setting("lr", "auto: a few are tried first" if lr == "auto" else f"{lr:g}")
    yield "schedule", f"{train['optimizer']}, warm-up of {train['warmup']}, then {train['schedule']}"
    yield from _machine_lines(report["machine"])


def _machine_lines(machine: Json) -> Iterator[Line]:
    """Yield the device, parallelism, backend and micro-batch that the run would choose, and its expected memory."""
    yield "device", f"{machine['device']}, {machine['precision']}, {counted(machine['ranks'], 'rank')}"
    if machine["ranks"] > 1:
        sharding = f", each copy over {machine['shard_ranks']} ranks" if machine["parallelism"] == "hsdp" else ""
        yield "parallelism", machine["parallelism"] + sharding
    yield "kernels", f"{machine['kernels']}: {machine['kernels_reason']}"
    checkpointing = ", with activation checkpointing" if machine["activation_checkpointing"] else ""
    yield "micro-batch", f"up to {machine['micro_batch_tokens']:,} tokens{checkpointing}"
    holder = "this machine" if machine["is_here"] else "such a GPU"
    needed_gb = machine["needed_memory"] / 1e9
    free_gb = machine["available_memory"] / 1e9
    memory = f"{needed_gb:,.1f} GB expected; {holder} has {free_gb:,.1f} GB free"
    if machine["device"] != "cpu":
        memory = f"for each rank {memory}; and {machine['pinned_memory'] / 1e9:,.1f} GB of pinned main memory"
    yield "memory", Text(memory, "" if machine["fits"] else "red")
    if machine["device"] != "cpu":
        place = "beside the ranks" if machine["evals_fit"] else "while the ranks pause"
        yield "eval memory", f"{machine['scoring_memory'] / 1e9:,.1f} GB expected, {place}"


def _eval_and_export_lines(job: Json) -> Iterator[Line]:
    """Yield when each eval runs, and which checkpoint each export is made of."""
    for name, settings in job["evals"].items():
        when = f"every {settings['every']}" if settings["every"] else "at the end"
        if settings.get("split") == "test":
            when = "on the test rows, once the checkpoint is chosen"
        yield f"eval {name}", f"{settings['type']}, {when}"
    if not job["data"]["train"]:
        exported = "the model"
    elif best := job["best"]:
        exported = f"the checkpoint with the {best['mode']} {best['metric']}"
    else:
        exported = "the last checkpoint"
    for name, settings in job["exports"].items():
        yield f"export {name}", f"{settings['format']}, of {exported}"
