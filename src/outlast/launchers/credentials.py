"""The secrets that a run's processes are given, among them the user's token for the Hugging Face Hub."""

import os

from outlast.job.settings.job import Job


def secret_variables(job: Job, names: list[str]) -> dict[str, str]:
    """Return the secrets to send to a job's machines: the named variables, and the token if the job uses our hub."""
    own_hub = os.environ.get("HF_ENDPOINT")
    uses_own_hub = job.compute.env.get("HF_ENDPOINT", own_hub) == own_hub
    of_hub = hub_variables() if uses_own_hub else {}
    return of_hub | {name: os.environ[name] for name in names if name in os.environ}


def hub_variables() -> dict[str, str]:
    """Return the user's token, wherever `huggingface_hub` finds it, and any other hub than the default, as variables.

    They are to travel as secrets do. The token stays behind if HF_HUB_DISABLE_IMPLICIT_TOKEN is set, under which this
    machine's own check of the job does without it too.
    """
    import huggingface_hub

    variables = {}
    if endpoint := os.environ.get("HF_ENDPOINT"):  # A private hub's token must not be sent to the public one.
        variables["HF_ENDPOINT"] = endpoint
    is_withheld = os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE")
    if not is_withheld and (token := huggingface_hub.get_token()):
        variables["HF_TOKEN"] = token
    return variables
