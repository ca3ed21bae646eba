"""`outlast.check`, and the report that it returns."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from outlast.api.arguments import PathLike, location_of, require_at_least
from outlast.api.display import Display, default_display
from outlast.api.process_state import in_callers_process
from outlast.errors import InputError
from outlast.job.loader import JobSource, Overrides, read_job
from outlast.runs.views.reader import RunReader
from outlast.storage.records import Json
from outlast.wording import worded, worded_for_python


class CheckReport(Mapping[str, Any]):
    """What `outlast check` shows. It prints as text, and shows itself in a notebook.

    It is also a mapping with the values of `outlast check --json`, such as `report["data"]["truncation"]`.
    """

    def __init__(self, values: Json) -> None:
        # Imported here, inside `in_callers_process`, because importing rich draws from Python's global generator.
        from outlast.api.check.rendering import report_html, report_text

        self._values: Json = json.loads(json.dumps(values))
        self._values["warnings"] = [worded(warning) for warning in self._values["warnings"]]
        self._text = report_text(self._values)
        self._html = report_html(self._values)

    @property
    def warnings(self) -> list[str]:
        """What is allowed but may surprise, as sentences. An error raises `InputError` instead."""
        return list(self._values["warnings"])

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


@worded_for_python
def check(
    job: JobSource,
    overrides: Overrides = (),
    *,
    samples: int = 2,
    gpu: str | None = None,
    parent: RunReader | PathLike | None = None,
    display: Display | None = None,
) -> CheckReport:
    """Make every check that a run makes before training, and return a report on the job's data, plan and memory.

    `samples` is how many examples the report shows. `gpu`, such as "80GB", plans for GPUs with that much memory in
    place of this machine. `parent` checks the job as a branch of a run, or of "RUN@STEP". Wrong input raises
    `InputError`. The tokens are cached, so the run then starts at once.
    """
    require_at_least("samples", samples, 0)
    settings = read_job(job, overrides)
    gpu_bytes = None if gpu is None else _parse_gpu_memory(str(gpu))
    parent_location = location_of(parent) if parent else None
    with in_callers_process(display or default_display()), settings.locating_errors():
        from outlast.api.check.values import build_report

        return CheckReport(build_report(settings, samples, gpu_bytes, parent_location))


def _parse_gpu_memory(text: str) -> int:
    """Return the bytes in a size such as `80GB` or `24GiB`."""
    match = re.fullmatch(r"(?P<amount>\d{1,4}(?:\.\d+)?) ?G(?P<binary>i?)B?", text.strip(), re.IGNORECASE)
    if not match or float(match["amount"]) < 1:
        raise InputError(f"--gpu takes the memory of one GPU, such as 80GB or 24GiB, not {text!r}.")
    unit = 2**30 if match["binary"] else 10**9
    return int(float(match["amount"]) * unit)
