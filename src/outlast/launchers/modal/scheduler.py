"""Modal, as `outlast run` deals with it: one call of one function, in a detached app."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, requires, version

import modal
from grpclib.exceptions import ProtocolError, StreamTerminatedError

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import RunRequest
from outlast.launchers.modal import function
from outlast.launchers.scheduler import sizes
from outlast.launchers.scheduler.containers import CREDENTIALS_ADVICE, ContainerHandover
from outlast.launchers.scheduler.interface import LiveJob, SchedulerError
from outlast.launchers.scheduler.queued import record_queued, stopped_entry
from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.storage.records import Json

log = logging.getLogger("outlast")
_MAX_RETRIES = 10
_EXTRAS_THAT_JOBS_USE = ("datasets", "harness", "liger", "qlora", "tensorboard", "wandb")
# Only these of the client's errors say that a call is over. Any other, such as InternalError, is about our request.
_ENDS_OF_A_CALL = (
    modal.exception.TimeoutError,  # The call ran out of time, or its result is too old to fetch.
    modal.exception.RemoteError,
    modal.exception.InternalFailure,
    modal.exception.ExecutionError,
    modal.exception.NotFoundError,
    modal.exception.InputCancellation,
)
_NO_ANSWER_ERRORS = (modal.Error, OSError, ProtocolError, StreamTerminatedError)


class ModalScheduler(function.ModalSchedulerBase):
    """Submits a run through Modal's Python client. A job's id is the id of its app."""

    def preview(self) -> str:
        default_image = {
            "python": _python_version(),
            "apt": ["g++"],
            "pip": _pinned_requirements(),
            "source": "outlast",
        }
        plan = {
            "app": self._app_name(),
            "image": self.job.compute.image or default_image,
            **self._function_options(),
            "retries": _MAX_RETRIES,
            "secrets": list(dict.fromkeys([*self.job.secrets, *self.secret_variables])),
            "run": self.store.url,
        }
        return json.dumps(plan, indent=2)

    @contextmanager
    def preflight(self) -> Iterator[Job]:
        """Also check that Modal answers, that the user is signed in, and that the image's Secret exists."""
        with super().preflight() as job:
            with _translating_errors():
                modal.Client.from_env().hello()
                self._registry_secret()
            yield job

    def submit(self, journal: Journal, request: RunRequest) -> str:
        handover = self.upload_files(request)
        app = modal.App(self._app_name(), include_source=False)
        with _translating_errors():
            register_function = app.function(
                image=self._image(),
                secrets=[modal.Secret.from_dict(dict(self.secret_variables))],
                retries=modal.Retries(max_retries=_MAX_RETRIES, initial_delay=0.0),
                single_use_containers=True,
                **self._function_options(),
            )
            remote_function = register_function(function.run)
            log.warning("Making Modal's image, which takes minutes the first time.")
            with app.run(detach=True):
                app_id = str(app.app_id)
                # `live_jobs` asks Modal about every app that has a request here, so those of ended apps are deleted.
                for name in self.store.names(layout.REQUESTS):
                    self.store.delete(f"{layout.REQUESTS}/{name}")
                self.store.write_json(self.request_path(app_id), handover)
                record_queued(journal, handover.job, self.handle(app_id))
                call = remote_function.spawn(self.store.url, app_id)
                self.store.write_json(self.request_path(app_id), replace(handover, call=call.object_id))
        return app_id

    def live_jobs(self, run_id: str) -> list[LiveJob]:
        app_ids = [name.removesuffix(".json") for name in self.store.names(layout.REQUESTS)]
        return [job for job in map(self.describe, app_ids) if job]

    def describe(self, app_id: str) -> LiveJob | None:
        return LiveJob(app_id) if self._call_result(app_id) is None else None

    def explain_end(self, journal: Journal, app_id: str) -> RunEnded:
        result = self._call_result(app_id)
        logs_command = f"modal app logs {app_id}"
        if result == messages.NO_RUN_FOLDER:
            message = f"Modal's container cannot read {self.store.url}; see {logs_command}. {CREDENTIALS_ADVICE}"
            return RunEnded("failed", message, InputError.exit_status)
        reason = str(result).strip()[-1000:] or "cancelled"
        return stopped_entry(f"{self.noun} {app_id} ended before the run did ({reason}); see {logs_command}")

    def cancel(self, app_id: str) -> None:
        call = self._function_call(app_id)
        if call is not None:
            with _translating_errors():
                call.cancel()

    def clean_up(self, run_id: str, app_id: str) -> None:
        """Cancel the call, so that it is not billed for if it was wrongly taken to have ended."""
        with suppress(SchedulerError, InputError):
            self.cancel(app_id)

    def _registry_secret(self) -> "modal.Secret | None":
        """Return the Secret that `compute.image_secret` names, if it names one."""
        name = self.job.compute.image_secret
        try:
            return modal.Secret.from_name(name).hydrate() if name else None
        except modal.exception.NotFoundError:
            problem = f"compute.image_secret: Modal has no Secret named {name}. Make it with modal secret create."
            raise self.job.located(InputError(problem, "compute.image_secret")) from None

    def _app_name(self) -> str:
        safe_name = re.sub("[^A-Za-z0-9_.-]+", "-", self.job.name)
        return f"outlast-{safe_name[:50]}"

    def _function_options(self) -> Json:
        """Return the arguments of `modal.App.function` that give the container's size, time limit and environment."""
        compute = self.job.compute
        gpus = compute.gpus_ordered
        return {
            "gpu": f"{compute.gpu}:{gpus}" if compute.gpu and gpus else None,
            "cpu": float(sizes.cores(compute, gpus)),
            "memory": sizes.memory_bytes(compute, gpus) >> 20,  # in MiB
            "timeout": function.CALL_SECONDS,
            "env": self.plain_variables,
        }

    def _image(self) -> "modal.Image":
        """Return the job's own image, or else one with this machine's Python, libraries and copy of outlast."""
        if self.job.compute.image:
            return modal.Image.from_registry(self.job.compute.image, secret=self._registry_secret())
        image = modal.Image.debian_slim(_python_version()).apt_install("g++").pip_install(*_pinned_requirements())
        return image.add_local_python_source("outlast", ignore=["**/__pycache__"])

    def _function_call(self, app_id: str) -> "modal.FunctionCall | None":
        """Return an app's call, or None if the command that submitted the app has not recorded one."""
        handover = self.store.read_message(self.request_path(app_id), ContainerHandover)
        return modal.FunctionCall.from_id(handover.call) if handover and handover.call else None

    def _call_result(self, app_id: str) -> object:
        """Return the value that an app's call returned or the exception that it raised, or None while it still runs."""
        call = self._function_call(app_id)
        if call is None:
            return "it was never called"
        try:
            return call.get(timeout=0)
        except _ENDS_OF_A_CALL as error:
            return error
        except TimeoutError:
            return None
        except _NO_ANSWER_ERRORS as error:
            raise SchedulerError(f"Modal does not answer: {error}") from None
        except Exception as error:  # The container's own exception.
            return error


@contextmanager
def _translating_errors() -> Iterator[None]:
    """Turn the errors of Modal's client into InputError where the user can mend them, and else into SchedulerError."""
    try:
        yield
    except modal.exception.AuthError as error:
        raise InputError(f"Modal does not know you: {error} Sign in with modal setup.") from None
    except modal.exception.InvalidError as error:
        raise InputError(f"Modal refuses what compute asks for: {error}") from None
    except modal.exception.ImageBuildError as error:
        fix = "For a private image, name its registry's Secret in compute.image_secret."
        raise InputError(f"Modal cannot make the image: {error} {fix}") from None
    except (modal.Error, ProtocolError, StreamTerminatedError) as error:
        raise SchedulerError(f"Modal: {error}") from None


def _python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _pinned_requirements() -> list[str]:
    """Return outlast's requirements, and those of the installed extras that a job can use, at this machine's versions.

    A local suffix such as `+cpu` is dropped, so that the container gets torch's default build, which supports GPUs.
    """
    pinned = []
    for requirement in requires("outlast") or ():
        name = re.match(r"[\w.-]+", requirement)
        extra = re.search(r"extra == .(\w+)", requirement)
        if name and (not extra or extra[1] in _EXTRAS_THAT_JOBS_USE):
            with suppress(PackageNotFoundError):
                public_version = version(name[0]).partition("+")[0]
                pinned.append(f"{name[0]}=={public_version}")
    return pinned
