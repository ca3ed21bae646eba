"""The signed webhook. Events are made from the journal and sent one at a time, so an outage loses and reorders none."""

import hashlib
import hmac
import os
import time

import httpx2

from outlast.errors import OutlastError
from outlast.job.settings.trackers import Webhook
from outlast.runs.journal.entries import AttemptEnded, Claimed, Entry, RunEnded, TryEnded, Work
from outlast.runs.journal.journal import read_entry
from outlast.runs.journal.messages import Progress
from outlast.runs.journal.state import RunState
from outlast.runs.views.status import open_progress, status_of
from outlast.storage.records import Json
from outlast.storage.store import Store, to_json
from outlast.system.http_requests import send_request
from outlast.trackers import Tracker, files

TIMEOUT_SECONDS = 10


class WebhookSender(Tracker):
    """The tracker that posts a run's events, and heartbeats between them, to the user's URL."""

    def __init__(self, store: Store, state: RunState, settings: Webhook) -> None:
        self._store = store
        self._url = settings.url or os.environ[settings.url_env or ""]
        self._signing_key = os.fsencode(os.environ[settings.secret_env])
        self._heartbeat_seconds = settings.heartbeat.amount
        self._last_heartbeat = time.monotonic()
        self._replayed = RunState()
        """The run's state as of the entry whose event is being sent."""
        self._last_delivered_entry = store.read_json(files.WEBHOOK_CURSOR) or 0

    def send(self, state: RunState) -> None:
        replayed = self._replayed
        while replayed.entries < state.entries:
            entry, entry_time = read_entry(self._store, replayed.entries + 1)
            work_of_try = {started.number: started.work for started in replayed.running}
            replayed.apply(entry, entry_time)
            if replayed.entries <= self._last_delivered_entry:
                continue
            if event := self._event_for(entry, work_of_try):
                self._post({"id": f"{replayed.run_id}-{replayed.entries}", "time": entry_time, **event})
                self._store.write_json(files.WEBHOOK_CURSOR, replayed.entries)
        if not state.ended and time.monotonic() - self._last_heartbeat >= self._heartbeat_seconds:
            self._send_heartbeat(state)

    def _send_heartbeat(self, state: RunState) -> None:
        self._last_heartbeat = time.monotonic()
        now = time.time()
        status = status_of(self._store, state, open_progress(self._store, state), supervised=True)
        progress = {key: status[key] for key in ("step", "steps", "used_seconds", "latest", "speed")}
        self._post({"id": f"{state.run_id}-beat-{now:.3f}", "time": now, "event": "heartbeat", **progress})

    def _event_for(self, entry: Entry, work_of_try: dict[int, Work]) -> Json | None:
        """Return the event that announces the journal entry which has just been replayed, or None if it has none.

        `work_of_try` says what each eval or export that was running before the entry was working on.
        """
        state = self._replayed
        match entry:
            case Claimed():
                is_continued = state.claim > 1
                return {
                    "event": "started",
                    "continued": is_continued,
                    "step": state.step,
                    "steps": state.metadata.steps,
                }
            case AttemptEnded(outcome="preempted" | "lost" | "failed" | "hung"):
                return {
                    "event": "preempted" if entry.outcome in ("preempted", "lost") else "attempt_failed",
                    "attempt": len(state.attempts),
                    "step": entry.progress.get("step", state.step),
                    "checkpoint_step": state.step,
                    "outcome": entry.outcome,
                    "message": entry.message,
                }
            case TryEnded(final=True):
                return self._validation_event(work_of_try[entry.number])
            case RunEnded():
                return self._finished_event(entry)
        return None

    def _validation_event(self, work: Work) -> Json | None:
        """Return the event with the result of an eval of a checkpoint. Exports and their evals have no event."""
        if work.kind != "eval" or work.of_export:
            return None
        result = self._replayed.results[work.id]
        return {
            "event": "validation",
            "eval": work.name,
            "step": work.step,
            "state": result.state,
            "metrics": result.metrics,
            "message": result.message,
        }

    def _finished_event(self, entry: RunEnded) -> Json:
        status = status_of(self._store, self._replayed, Progress(), supervised=False)
        return {
            "event": "finished",
            "reason": entry.state,
            "message": entry.message,
            "exit_status": entry.exit_status,
            "step": status["step"],
            "steps": status["steps"],
            "used_seconds": status["used_seconds"],
            "results": {key: status[key] for key in ("latest", "best", "evals", "checkpoints", "exports")},
        }

    def _post(self, event: Json) -> None:
        """Sign an event and post it. Raise OutlastError unless the receiver answers with a 2xx status.

        A redirect counts as a failure. No error's message contains the URL, which may be a secret.
        """
        state = self._replayed
        run = {"id": state.run_id, "name": state.job["name"], "path": self._store.url}
        body = to_json(event | {"run": run, "number": state.entries, "sent": time.time()}).encode()
        signature = hmac.new(self._signing_key, body, hashlib.sha256).hexdigest()
        headers = {"Content-Type": "application/json", "X-Outlast-Signature": f"sha256={signature}"}
        try:
            with send_request("POST", self._url, headers, body, TIMEOUT_SECONDS) as response:
                if not response.is_success:
                    raise OutlastError(f"the receiver answered {response.status_code}")
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise OutlastError(f"the receiver cannot be reached: {error}") from None
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            raise OutlastError(f"the receiver gave no answer ({type(error).__name__})") from None
