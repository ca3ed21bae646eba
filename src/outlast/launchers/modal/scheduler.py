"""Modal, as `outlast run` deals with it: one call of one function, in a detached app."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any

import modal

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Request
from outlast.launchers.modal import function
from outlast.launchers.scheduler.containers import UNSEEN, ContainerRequest
from outlast.launchers.scheduler.submit import SchedulerError, Submitted, record, stopped
from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.storage.records import Json

log = logging.getLogger("outlast")
_MOST_RETRIES = 10
_FOR_JOBS = ("datasets", "harness", "qlora", "tensorboard", "wandb")
_UNANSWERED = (modal.exception.ConnectionError, modal.exception.ServiceError, modal.exception.AuthError, OSError)


class Modal(function.ModalApp):
    def preview(self) -> str:
        image = self.job.compute.image or {
            "python": _python(),
            "apt": ["g++"],
            "pip": _requirements(),
            "source": "outlast",
        }
        plan = {"app": self._name(), "image": image, **self._resources(), "retries": _MOST_RETRIES}
        return json.dumps(plan | {"secrets": self.job.secrets, "run": self.store.url}, indent=2)

    def _name(self) -> str:
        return f"outlast-{re.sub('[^A-Za-z0-9_.-]+', '-', self.job.name)[:50]}"

    def _resources(self) -> Json:
        compute = self.job.compute
        gpus = compute.ranks_per_node if compute.gpus_per_node is None else compute.gpus_per_node
        return {
            "gpu": f"{compute.gpu}:{gpus}" if compute.gpu and gpus else None,
            "cpu": float(compute.ranks_per_node * (compute.threads or 1)),
            "memory": compute.memory_bytes and compute.memory_bytes >> 20,
            "timeout": function.CALL_SECONDS,
            "env": self.variables,
        }

    def _image(self) -> Any:
        if self.job.compute.image:
            return modal.Image.from_registry(self.job.compute.image)
        image = modal.Image.debian_slim(_python()).apt_install("g++").pip_install(*_requirements())
        return image.add_local_python_source("outlast", ignore=["**/__pycache__"])

    @contextmanager
    def checked(self) -> Iterator[Job]:
        with super().checked() as job:
            with _asking():
                modal.Client.from_env().hello()
            yield job

    def enqueue(self, journal: Journal, request: Request) -> str:
        handed, app = self.hand_over(request), modal.App(self._name(), include_source=False)
        with _asking():
            remote = app.function(
                image=self._image(),
                secrets=[modal.Secret.from_dict(dict(self.secrets))],
                retries=modal.Retries(max_retries=_MOST_RETRIES, initial_delay=0.0),
                single_use_containers=True,
                **self._resources(),
            )(function.run)
            log.warning("Making Modal's image, which takes minutes the first time.")
            with app.run(detach=True):
                app_id = str(app.app_id)
                for name in self.store.names(layout.REQUESTS):
                    self.store.delete(f"{layout.REQUESTS}/{name}")
                self.store.write_json(self.request_path(app_id), handed)
                record(journal, handed.job, self.handle(app_id))
                call = remote.spawn(self.store.url, app_id)
                self.store.write_json(self.request_path(app_id), replace(handed, call=call.object_id))
        return app_id

    def live(self, run_id: str) -> list[Submitted]:
        apps = (name.removesuffix(".json") for name in self.store.names(layout.REQUESTS))
        return [found for app_id in apps if (found := self.look(app_id))]

    def look(self, app_id: str) -> Submitted | None:
        return Submitted(app_id) if self._result(app_id) is None else None

    def _call(self, app_id: str) -> Any:
        handed = self.store.read_message(self.request_path(app_id), ContainerRequest)
        return modal.FunctionCall.from_id(handed.call) if handed and handed.call else None

    def _result(self, app_id: str) -> object:
        """What the call returned or raised; None while it has done neither."""
        if (call := self._call(app_id)) is None:
            return "it was never called"
        try:
            return call.get(timeout=0)
        except modal.exception.TimeoutError as error:  # the call's own, or that of a result which is too old
            return error
        except TimeoutError:
            return None
        except _UNANSWERED as error:
            raise SchedulerError(f"Modal does not answer: {error}") from None
        except (Exception, modal.exception.InputCancellation) as error:
            return error

    def ending(self, journal: Journal, app_id: str) -> RunEnded:
        result, logs = self._result(app_id), f"modal app logs {app_id}"
        if result == messages.NO_RUN_FOLDER:
            return RunEnded("failed", f"Modal's container cannot read {self.store.url}; see {logs}. {UNSEEN}", 2)
        return stopped(
            f"{self.noun} {app_id} ended before the run did ({str(result).strip()[-1000:] or 'cancelled'}); see {logs}"
        )

    def cancel(self, app_id: str) -> None:
        if (call := self._call(app_id)) is not None:
            with _asking():
                call.cancel()


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except modal.exception.AuthError as error:
        raise InputError(f"Modal does not know you: {error} Sign in with modal setup.") from None
    except modal.exception.InvalidError as error:
        raise InputError(f"Modal refuses what compute asks for: {error}") from None
    except modal.Error as error:
        raise SchedulerError(f"Modal: {error}") from None


def _python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _requirements() -> list[str]:
    """Ours, and those of the extras that are here, at this machine's versions. torch's own build has CUDA."""
    pinned = []
    for line in requires("outlast") or ():
        name, extra = re.match(r"[\w.-]+", line), re.search(r"extra == .(\w+)", line)
        if name and (not extra or extra[1] in _FOR_JOBS):
            with suppress(PackageNotFoundError):
                pinned.append(f"{name[0]}=={version(name[0]).partition('+')[0]}")
    return pinned
