"""Warning that a run's results may come from an earlier version of the user's own files.

A run names a function in a file or module, and continues whatever happens to that code, so that a fault can be mended.
In a notebook, though, an edit followed by the same call looks like a new experiment. An eval is scored again after an
edit, unless the run has recorded it without a hash of its code.
"""

from outlast.job.code_files import files_used_by, functions_by_key
from outlast.job.identity import has_code_hash
from outlast.runs.views.reader import RunReader
from outlast.storage.records import Json


def edited_code_warnings(run: RunReader) -> list[str]:
    """Return a sentence for each file of the user's code that was modified after the run began to use it."""
    job = run.settings
    functions = functions_by_key(job)
    if not functions:
        return []
    claims = [event for event in run.events() if event["kind"] == "Claimed"]
    if not claims:
        return []
    training_functions = functions_by_key({"train": job.get("train")}).values()
    warnings = []
    for key, function in functions.items():
        section, *names = key.split(".")
        files = files_used_by(function, job.get("workdir"))
        if section != "evals":
            began = claims[0]["time"]
            stale = "the steps that it took before then"
            fix = "To train with the code as it is now, give the job a new name."
        elif function in training_functions:  # The warning on training covers it.
            continue
        else:
            work = f"eval/{names[0]}"
            if has_code_hash(claims[-1]["fields"]["keys"].get(work, "")):
                continue
            began = _first_use(claims, work)
            stale = f"the scores that the eval {names[0]} gave before then"
            fix = "To score with the code as it is now, give the eval a new name."
        for file in files:
            if file.stat().st_mtime > began:
                warnings.append(f"{file} was modified after this run first used it, and the run keeps {stale}. {fix}")
    return list(dict.fromkeys(warnings))


def _first_use(claims: list[Json], work: str) -> float:
    """Return the time of the first claim in which an eval had the settings and the rows that it has now."""
    current_key = claims[-1]["fields"]["keys"].get(work)
    return float(next(claim["time"] for claim in claims if claim["fields"]["keys"].get(work) == current_key))
