"""`Run`: what a user does with a run, live or ended. Reading its folder is inherited from `RunReader`."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, overload

from outlast.api.arguments import (
    PathLike,
    check_step_and_export,
    location_of,
    model_location,
    require_at_least,
    rows_location,
)
from outlast.api.display import Display, default_display
from outlast.api.models.served_schema import SchemaArgument, schema_choice
from outlast.api.predictions.row_values import as_table, own_values, store_for_answering, text_column_of
from outlast.api.process_state import in_callers_process, interrupt_without_traceback
from outlast.api.scores import Score, scores_in
from outlast.errors import InputError
from outlast.job.stored.frames import Rows
from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.views.reader import RunReader, locate
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read
from outlast.wording import is_command, worded, worded_for_python

if TYPE_CHECKING:
    from outlast.api.models.chat import Conversation
    from outlast.api.models.export import ExportResult
    from outlast.api.predictions.predict import PredictionFile
    from outlast.context import Checkpoint

CUT_NOTE = "[cut at --max-new-tokens, or at the model's limit]"


class Run(RunReader):
    """A run's folder, with its scores and its models. Every call reads what is there now.

    Where a method takes `step` and `export`, they choose the model: a kept checkpoint, with 0 for the starting model,
    or one of the run's exports. The default is the best checkpoint, or the last if the job names no `best`.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._first_entry = store.read(layout.entry(1))

    def read_journal(self) -> Journal:
        """Return the journal of the run that the folder holds now. Raises `InputError` if the run has been removed."""
        # Every entry has a random token, so another first entry means another run.
        try:
            first_entry = self.store.read(layout.entry(1))
        except FileNotFoundError:
            raise InputError(f"{self.path}: this run has been removed.") from None
        if first_entry != self._first_entry:
            self._journal = Journal.open(self.store)
            self._first_entry = first_entry
        return super().read_journal()

    def scores(self, *, stderr: bool = False) -> list[Score]:
        """Return one dict for each score: `eval`, `metric`, `step`, `export`, `value`, `rows`, `low` and `high`.

        `low` and `high` are the value's 95% interval. The checkpoints' scores come first, by rising step, and have None
        as their `export`. With `stderr`, each dict also has the standard error of its value.
        """
        scores = list(scores_in(self.status()))
        if not stderr:
            for score in scores:
                del score["stderr"]
        return scores

    def checkpoints(self) -> list["Checkpoint"]:
        """Return the checkpoints that the run keeps, by rising step."""
        return [self.checkpoint(commit.step) for commit in self.read_state().stored]

    def checkpoint(self, step: int | None = None) -> "Checkpoint":
        """Return the checkpoint at `step`. The default is the best, or the last if the job names no `best`."""
        from outlast.context import open_checkpoint

        return open_checkpoint(self, step)

    @worded_for_python
    def chat(
        self,
        prompt: str | Sequence[Mapping[str, object]],
        *,
        step: int | None = None,
        export: str | None = None,
        max_new_tokens: int = 256,
        schema: SchemaArgument = None,
        display: Display | None = None,
    ) -> str:
        """Return the model's greedy answer to a text, or to a list of messages that ends with the user's turn.

        Any reasoning is left out. A model that has seen only running text continues the text instead. The model stays
        in memory for the next call, until another is used or `outlast.unload_model()` is called. `schema` is as in
        `predict`.
        """
        display = display or default_display()
        check_step_and_export(step, export)
        require_at_least("max_new_tokens", max_new_tokens, 1)
        chosen_schema = schema_choice(schema)
        with in_callers_process(display):
            from outlast.api.models.chat import Responder, as_messages
            from outlast.api.models.loaded_model import ModelChoice, using_model

            messages = as_messages(prompt)
            with using_model(self, ModelChoice(step, export)) as model:
                reply = Responder(model, chosen_schema).reply_to(messages, max_new_tokens)
        if not reply.finished:
            display.note(worded(CUT_NOTE))
        return reply.answer

    @worded_for_python
    def conversation(
        self,
        *,
        step: int | None = None,
        export: str | None = None,
        schema: SchemaArgument = None,
        display: Display | None = None,
    ) -> "Conversation":
        """Load the model, and return a conversation that remembers its turns and can stream its replies."""
        display = display or default_display()
        check_step_and_export(step, export)
        chosen_schema = schema_choice(schema)
        with in_callers_process(display):
            from outlast.api.models.chat import Conversation, Responder
            from outlast.api.models.loaded_model import ModelChoice, using_model

            with using_model(self, ModelChoice(step, export)) as model:
                return Conversation(Responder(model, chosen_schema), display)

    @overload
    def predict(
        self,
        rows: Rows | PathLike,
        *,
        to: None = None,
        step: int | None = None,
        export: str | None = None,
        model: RunReader | PathLike | None = None,
        max_new_tokens: int | None = None,
        column: str = "prediction",
        min_confidence: float | None = None,
        schema: SchemaArgument = None,
        encoding: str = "utf-8",
        skip_bad_rows: bool = False,
        display: Display | None = None,
    ) -> list[Json]: ...

    @overload
    def predict(
        self,
        rows: Rows | PathLike,
        *,
        to: PathLike,
        step: int | None = None,
        export: str | None = None,
        model: RunReader | PathLike | None = None,
        max_new_tokens: int | None = None,
        column: str = "prediction",
        min_confidence: float | None = None,
        schema: SchemaArgument = None,
        encoding: str = "utf-8",
        skip_bad_rows: bool = False,
        display: Display | None = None,
    ) -> "PredictionFile": ...

    @worded_for_python
    def predict(
        self,
        rows: Rows | PathLike,
        *,
        to: PathLike | None = None,
        step: int | None = None,
        export: str | None = None,
        model: RunReader | PathLike | None = None,
        max_new_tokens: int | None = None,
        column: str = "prediction",
        min_confidence: float | None = None,
        schema: SchemaArgument = None,
        encoding: str = "utf-8",
        skip_bad_rows: bool = False,
        display: Display | None = None,
    ) -> "list[Json] | PredictionFile":
        """Return one dict for each row, in order, with the row's own columns and the greedy answer under `column`.

        `rows` is a path, a frame, a `Dataset` or a list of dicts, with the columns that the job reads. A list of
        texts is a column of prompts. `model` is another model, in place of the run's. With `skip_bad_rows`, a row
        that cannot be read gets None.

        In a job with `match: label`, every answer is a label, and has a `confidence` beside it. A row whose confidence
        is below `min_confidence` gets None for its label.

        With a `schema`, a JSON schema or the path of its file, every answer is JSON text that fits, unless `finished`
        beside it is False. The default is the schema under which the job is scored, and `"none"` turns that off.

        With `to`, a new .jsonl or .csv file, the rows are written there as they are answered, and are not returned.
        Repeating the call after an interruption continues that file.
        """
        from outlast.data.readers.decoding import checked_encoding

        display = display or default_display()
        encoding = checked_encoding(encoding)
        if sum(choice is not None for choice in (step, export, model)) > 1:
            raise InputError("Give only one of --step, --export and --model.")
        require_at_least("step", step, 0)
        require_at_least("max_new_tokens", max_new_tokens, 1)
        is_share = isinstance(min_confidence, Real) and 0 <= min_confidence <= 1
        if min_confidence is not None and not is_share:
            raise InputError(f"--min-confidence must be a number from 0 to 1, such as 0.9, not {min_confidence!r}.")
        output = None if to is None else _predictions_file(to)
        chosen_schema = schema_choice(schema)
        rows = as_table(rows, text_column_of(self.read_state()))
        is_path = isinstance(rows, str | os.PathLike)
        if is_path:
            _refuse_text_as_path(rows)
            path = rows_location(rows, "rows")
            absent_columns: dict[str, str] = {}
        else:
            path, absent_columns = store_for_answering(rows, is_written_back=output is not None)
        name = path if is_path else "rows"
        with in_callers_process(display):
            from outlast.api.models.loaded_model import ModelChoice
            from outlast.api.predictions.predict import PredictRequest, predict_rows, predict_to_file

            choice = ModelChoice(step, export, model_location(model))
            request = PredictRequest(
                path,
                name,
                choice,
                encoding,
                column,
                max_new_tokens,
                min_confidence,
                skip_bad_rows,
                absent_columns,
                chosen_schema,
            )
            if output:
                return predict_to_file(self, request, output, display)
            answered, new_columns = predict_rows(self, request, display)
        if is_path:
            return answered
        # The model read the rows as JSON. The caller gets their own values back, such as timestamps.
        new_cells = ({name: row[name] for name in new_columns} for row in answered)
        return [values | cells for values, cells in zip(own_values(rows), new_cells, strict=True)]

    @worded_for_python
    def export(
        self,
        *,
        step: int | None = None,
        format: str | None = None,
        to: PathLike | None = None,
        dtype: str | None = None,
        quantization: str | None = None,
        group_size: int | None = None,
        calibration: Rows | PathLike | None = None,
        score: bool = True,
        push: str | None = None,
        public: bool = False,
        export: str | None = None,
        display: Display | None = None,
    ) -> "ExportResult":
        """Write a kept checkpoint into the new or empty folder `to`, with its scores and a model card.

        `format` is `hf` by default, and `to` is `./NAME-STEP-FORMAT`. The files are loaded in a new process, and with
        `score` the job's evals score them. `push` uploads them to a repository of the Hugging Face hub, which is
        private unless `public`. `export` uploads one of the run's own exports instead. The run is not changed.
        """
        from outlast.api.models.export import ExportRequest, export_run

        require_at_least("step", step, 0)
        require_at_least("group_size", group_size, 1)
        is_off = isinstance(calibration, str) and calibration == "none"
        if calibration is not None and not is_off:
            calibration = rows_location(calibration, "calibration")
        settings = {
            "format": format,
            "dtype": dtype,
            "quantization": quantization,
            "group_size": group_size,
            "calibration": calibration,
        }
        given = {key: value for key, value in settings.items() if value is not None}
        folder = None if to is None else Path(to)
        request = ExportRequest(step, given, folder, score, push, public, export)
        with interrupt_without_traceback():
            return export_run(self, request, display or default_display())

    def _repr_html_(self) -> str:
        from outlast.api.display.notebook import run_html

        return run_html(self.status())


RunLike = RunReader | PathLike
"""A `Run`, a run's folder or URL, or its name under ./runs."""


def open_run(run: RunLike) -> Run:
    """Open a run by its folder, its URL, or its name under ./runs. A `Run` is returned as it is."""
    if isinstance(run, Run):
        return run
    return Run(open_to_read(locate(location_of(run))))


def _refuse_text_as_path(rows: PathLike) -> None:
    """Raise `InputError` if Python's caller has given a question where a path was expected."""
    if is_command() or not isinstance(rows, str) or "://" in rows or os.path.lexists(rows):
        return
    has_file_ending = re.search(r"\S\.[\w*]+$", rows)
    is_folder_or_hub_name = re.fullmatch(r"\S*[/*]\S*", rows)
    if not has_file_ending and not is_folder_or_hub_name:
        raise InputError(f"rows: {rows!r:.60} is no file. To answer one text, use run.chat(text), or give a list.")


def _predictions_file(to: PathLike) -> Path:
    """Return `to` as a path. Raises `InputError` unless it names a local JSON Lines or CSV file."""
    path = Path(to)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".csv") or path.parts[0].endswith(":"):
        raise InputError(f"--to {path}: name a local file that ends in .jsonl or .csv.")
    return path
