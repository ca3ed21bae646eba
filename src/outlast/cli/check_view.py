"""`outlast check` for people. The user's text only ever goes into `Text`, so it is never read as markup."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from outlast.text import counted, escaped

Report = dict[str, Any]
Line = tuple[str, str | Text]

BAR = 36
SHOWN_CHARS = 500  # of one stretch of learned or unlearned text
LEARNED = "bold green"


def print_report(report: Report, run_command: list[str]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console = Console(highlight=False, width=10_000)  # a pipe gets whole lines

    def section(title: str, lines: Iterator[Line]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", min_width=14, no_wrap=True)
        table.add_column(overflow="fold")
        for label, value in lines:
            table.add_row(Text(label), value if isinstance(value, Text) else _text(value))
        if table.rows:
            console.print(Text(title, "bold"))
            with console.capture() as captured:
                console.print(Padding.indent(table, 2))
            console.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()) + "\n")

    data = report.get("data")
    section("Model" if report["job"]["model"] else "Your own loop", _model(report))
    if data:
        section("Data", _data(report))
        section("Tokens in a " + _noun(data), _lengths(data, report["job"]["data"]["seq_len"]))
        section("Faults looked for", _faults(data, report["job"]["data"]["seq_len"]))
        coloured = console.color_system is not None and not console.no_color
        for sample in data["samples"]:
            legend = Text("learned tokens are ").append("green", LEARNED) if coloured else Text("⟦learned tokens⟧")
            console.print(Text.assemble(("Example ", "bold"), _text(sample["place"]), "  (", legend, ")"))
            _print_sample(console, sample["rows"], coloured)
        section("Training", _training(report))
    section("Evals and exports", _results(report["job"]))
    for warning in report["warnings"]:
        console.print(Text("Warning: ", "bold yellow") + _text(warning), soft_wrap=True)
    warnings = len(report["warnings"])
    verdict = f"\nNo errors, {counted(warnings, 'warning')}." if warnings else "No errors, no warnings."
    console.print(Text(verdict, "bold") + _text(f" Next: {shlex.join(run_command)}", False), soft_wrap=True)


def _text(text: str, shorten_paths: bool = True) -> Text:
    text = text.replace(f"{os.environ.get('PWD', '//')}/", "") if shorten_paths else text
    return Text(escaped(text, but="\n"))


def _share(part: int, whole: int) -> str:
    return "under 0.1%" if 0 < part < whole / 1000 else f"{part / max(whole, 1):.1%}"


def _noun(data: Report) -> str:
    return {"text": "document", "supervised": "row", "preference": "pair"}[data["kind"]]


def _model(report: Report) -> Iterator[Line]:
    job = report["job"]
    if parent := report.get("parent"):
        yield "branch of", f"{parent['run']} at step {parent['step']:,}"
    if not (model := job["model"]):
        yield "entrypoint", f"{job['entrypoint']}, which imports"
        yield "params", ", ".join(f"{name}={value}" for name, value in job["params"].items()) or "none"
        return
    revision = f" at {report['model_revision'][:10]}" if report["model_revision"] else ""
    yield "start", f"{model['pretrained'] or 'random weights'}{revision} ({report['model_type']})"
    yield "parameters", f"{report['parameters']:,}"
    if lora := model["lora"]:
        method = ("4-bit base, " if model["quantize"] else "") + ("DoRA" if lora["dora"] else "LoRA")
        targets = ", ".join(lora["targets"] or ["the hidden layers"])
        share = _share(report["trained_parameters"], report["parameters"])
        yield "trained", f"{report['trained_parameters']:,} ({share}): {method} of rank {lora['rank']} on {targets}"
    else:
        yield "trained", "all" if job["data"]["train"] else "none: the job has no data.train"


def _data(report: Report) -> Iterator[Line]:
    data, settings = report["data"], report["job"]["data"]
    weights = [source["weight"] or 0 for source in settings["train"]]
    for source, weight in zip(data["sources"], weights, strict=True):
        files = f" ({source['files']:,} files)" if source["files"] > 1 else ""
        yield "source", source["path"] + files + (f", {weight / sum(weights):.0%} of the examples" if weight else "")
        nouns = {"text": "text document", "token shard": "token shard"}
        shapes = ", ".join(counted(rows, nouns.get(shape, f"{shape} row")) for shape, rows in source["shapes"].items())
        yield "", f"{shapes}; {source['tokens']:,} tokens"
        if source["sequences"] > source["rows"]:
            yield "", f"as {source['sequences']:,} sequences, since the template changes replies once they are history"
        if source["unused_columns"]:
            yield "unused columns", ", ".join(source["unused_columns"])
    noun = "window" if data["kind"] == "text" else "example"
    for name in ("train", "validation"):
        part = data[name]
        yield name, f"{counted(part['examples'], noun)}, {part['tokens']:,} tokens" if part else "none"
    if data["kind"] != "text":
        learned = data["truncation"]["learned_tokens"] - data["truncation"]["learned_tokens_lost"]
        held = 0 if not data["validation"] or isinstance(settings["validation"], list) else data["validation"]["tokens"]
        yield "learned", f"{min(learned / (data['train']['tokens'] + held), 1):.0%} of the tokens"
        yield "chat template", f"{data['chat_template']}; stops at {' or '.join(data['stop_tokens'])}"


def _lengths(data: Report, seq_len: int) -> Iterator[Line]:
    lengths = data["lengths"]
    if not lengths or sum(each["rows"] for each in lengths["histogram"]) < 2:
        return
    tallest, digits = max(each["rows"] for each in lengths["histogram"]), len(f"{lengths['max']:,}")
    for each in lengths["histogram"]:
        over = each["from"] > seq_len and data["kind"] != "text"
        bar = "█" * round(BAR * each["rows"] / tallest) or ("▏" if each["rows"] else "")
        line = Text(bar, "yellow" if over else "cyan").append(f" {each['rows']:,}", "default")
        yield f"{each['from']:>{digits},} to {each['to']:>{digits},}", line.append("  over seq_len" if over else "")
    yield "", "median {median:,}, 90% within {p90:,}, 99% within {p99:,}, longest {max:,}".format(**lengths)


def _found(count: int, problem: str, fine: str, examples: list[str]) -> Text:
    if not count:
        return Text(fine)
    return Text("\n").join([Text(problem, "yellow"), *(_text(f"  {example}") for example in examples)])


def _faults(data: Report, seq_len: int) -> Iterator[Line]:
    def pairs(found: Report) -> list[str]:
        return [f"{each['row']} matches {each['same_as']}" for each in found["first"]]

    noun, cut = _noun(data), data["truncation"]
    bad = sum(source["bad_rows"]["count"] for source in data["sources"])
    listed = [row for source in data["sources"] for row in source["bad_rows"]["first"]]
    yield "bad rows", _found(bad, f"{bad:,} skipped", "none", listed[:3])
    cost = (
        f"at seq_len {seq_len:,}, {counted(cut['shortened'], noun)} cut and {cut['dropped']:,} left out, losing "
        f"{_share(cut['learned_tokens_lost'], cut['learned_tokens'])} of the learned tokens"
    )
    fine = f"none: {'text is split into windows of' if data['kind'] == 'text' else 'all fit seq_len'} {seq_len:,}"
    left_out = [f"{place} is left out" for place in cut["first_dropped"]]
    yield "truncation", _found(cut["shortened"] + cut["dropped"], cost, fine, left_out)
    if data["lengths"]:
        repeats = data["duplicates"]["count"]
        yield "duplicates", _found(repeats, f"{counted(repeats, noun)} seen before", "none", pairs(data["duplicates"]))
    for found in data["shared"]:
        rest = f" of {found['rows']:,} also in the training data" + ("" if found["complete"] else " (a sample of it)")
        yield found["name"], _found(found["shared"], f"{found['shared']:,}{rest}", f"none{rest}", pairs(found))


def _print_sample(console: Console, rows: list[Report], coloured: bool) -> None:
    for side, row in zip(("chosen: ", "rejected: ") if len(rows) == 2 else ("",), rows, strict=True):
        body = Text()
        for index, piece in enumerate(row["pieces"]):
            text = piece["text"]
            if side == "rejected: " and index == 0 and text == rows[0]["pieces"][0]["text"]:
                text = "[the same prompt] "
            if (hidden := len(text) - SHOWN_CHARS) > 100:
                text = f"{text[: SHOWN_CHARS // 2]} [… {hidden:,} characters …] {text[-SHOWN_CHARS // 2 :]}"
            text = _text(f"⟦{text}⟧" if piece["learned"] and not coloured else text, False).plain
            body.append(text, LEARNED if piece["learned"] else "")
        console.print(Text(f"  {side}{len(row['tokens']):,} tokens, {sum(row['learned']):,} learned", "dim"))
        for line in body.split("\n"):
            for part in line.wrap(console, console.width - 4, overflow="fold") or [line]:
                console.print(Text.assemble(("  │ ", "dim"), part), soft_wrap=True)
    console.print()


def _training(report: Report) -> Iterator[Line]:
    train, machine = report["job"]["train"], report["machine"]

    def setting(key: str, text: str) -> Text:
        return _text(text).append("  (default)" if f"train.{key}" in report["defaults"] else "", "dim")

    teacher = f" from {train['teacher']}" if train["teacher"] else ""
    yield "objective", setting("objective", train["objective"] + teacher)
    steps = counted(report["steps"], "step") if "steps" in report else "the steps are counted when the run starts"
    duration = steps if train["duration"].endswith("steps") else f"{train['duration']}: {steps}"
    yield "duration", setting("duration", duration)
    yield "batch size", setting("batch_size", f"{train['batch_size']:,}")
    yield "learning rate", setting("lr", f"{train['lr']:g}")
    yield "schedule", f"{train['optimizer']}, warm-up of {train['warmup']}, then {train['schedule']}"
    yield "device", f"{machine['device']}, {machine['precision']}, {counted(machine['ranks'], 'rank')}"
    if machine["ranks"] > 1:
        group = f", each copy over {machine['shard_ranks']} ranks" if machine["parallelism"] == "hsdp" else ""
        yield "parallelism", machine["parallelism"] + group
    yield "kernels", f"{machine['kernels']}: {machine['kernels_reason']}"
    again = ", with activation checkpointing" if machine["activation_checkpointing"] else ""
    yield "micro-batch", f"up to {machine['micro_batch_tokens']:,} tokens{again}"
    needed, free = machine["needed_memory"], machine["available_memory"]
    there = "this machine has" if machine["is_here"] else "such a GPU has"
    memory = f"{needed / 1e9:,.1f} GB expected; {there} {free / 1e9:,.1f} GB free"
    if machine["device"] == "cuda":
        memory = f"for each rank {memory}; and {machine['pinned_memory'] / 1e9:,.1f} GB of pinned main memory"
    yield "memory", Text(memory, "" if machine["fits"] else "red")


def _results(job: Report) -> Iterator[Line]:
    for name, spec in job["evals"].items():
        yield f"eval {name}", f"{spec['type']}, " + (f"every {spec['every']}" if spec["every"] else "at the end")
    best = job["best"]
    which = f"the checkpoint with the {best['mode']} {best['metric']}" if best else "the last checkpoint"
    for name, spec in job["exports"].items():
        yield f"export {name}", f"{spec['format']}, of {which if job['data']['train'] else 'the model'}"
