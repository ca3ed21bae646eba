"""The signed webhook. Events are made from the journal and sent one at a time, so an outage loses and reorders none."""

import hashlib
import hmac
import http.client
import os
import time
import urllib.error
import urllib.request

from outlast.errors import OutlastError
from outlast.job.settings.trackers import Webhook
from outlast.runs.journal.entries import AttemptEnded, Claimed, Entry, RunEnded, TryEnded, Work
from outlast.runs.journal.journal import read_entry
from outlast.runs.journal.messages import Progress
from outlast.runs.journal.state import RunState
from outlast.runs.views.status import open_progress, status_of
from outlast.storage.records import Json
from outlast.storage.store import Store, to_json
from outlast.trackers import Tracker, files

TIMEOUT_SECONDS = 10


class WebhookSender(Tracker):
    def __init__(self, store: Store, state: RunState, settings: Webhook) -> None:
        self._store, self._heartbeat_seconds = store, settings.heartbeat.amount
        self._url = settings.url or os.environ[settings.url_env or ""]
        self._secret = os.fsencode(os.environ[settings.secret_env])
        self._state = RunState()
        self._delivered = store.read_json(files.WEBHOOK_CURSOR) or 0
        self._beat = time.monotonic()

    def send(self, state: RunState) -> None:
        told = self._state
        while told.entries < state.entries:
            entry, at = read_entry(self._store, told.entries + 1)
            works = {started.number: started.work for started in told.running}
            told.apply(entry, at)
            if told.entries > self._delivered and (event := self._event(entry, works)):
                self._post({"id": f"{told.run_id}-{told.entries}", "time": at, **event})
                self._store.write_json(files.WEBHOOK_CURSOR, told.entries)
        if not state.ended and time.monotonic() - self._beat >= self._heartbeat_seconds:
            self._beat, now = time.monotonic(), time.time()
            status = status_of(self._store, state, open_progress(self._store, state), supervised=True)
            progress = {key: status[key] for key in ("step", "steps", "used_seconds", "latest", "speed")}
            self._post({"id": f"{state.run_id}-beat-{now:.3f}", "time": now, "event": "heartbeat", **progress})

    def _event(self, entry: Entry, works: dict[int, Work]) -> Json | None:
        state = self._state
        match entry:
            case Claimed():
                where = {"step": state.step, "steps": state.known.steps}
                return {"event": "started", "continued": state.claim > 1, **where}
            case AttemptEnded(outcome="preempted" | "lost" | "failed" | "hung"):
                event = "preempted" if entry.outcome in ("preempted", "lost") else "attempt_failed"
                where = {"step": entry.progress.get("step", state.step), "checkpoint_step": state.step}
                why = {"outcome": entry.outcome, "message": entry.message}
                return {"event": event, "attempt": len(state.attempts), **where, **why}
            case TryEnded(final=True) if (work := works[entry.number]).kind == "eval" and not work.of_export:
                result = state.results[work.id]
                found = {"state": result.state, "metrics": result.metrics, "message": result.message}
                return {"event": "validation", "eval": work.name, "step": work.step, **found}
            case RunEnded():
                status = status_of(self._store, state, Progress(), supervised=False)
                why = {"reason": entry.state, "message": entry.message}
                where = {key: status[key] for key in ("step", "steps", "used_seconds")}
                results = {key: status[key] for key in ("latest", "best", "evals", "checkpoints", "exports")}
                return {"event": "finished", **why, "exit_status": entry.exit_status, **where, "results": results}
        return None

    def _post(self, event: Json) -> None:
        state = self._state
        run = {"id": state.run_id, "name": state.job["name"], "path": self._store.url}
        body = to_json(event | {"run": run, "number": state.entries, "sent": time.time()}).encode()
        signature = hmac.new(self._secret, body, hashlib.sha256).hexdigest()
        headers = {"Content-Type": "application/json", "X-Outlast-Signature": f"sha256={signature}"}
        request = urllib.request.Request(self._url, body, headers | {"User-Agent": "outlast"})
        # No message holds the URL, which may be a secret.
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as error:
            raise OutlastError(f"the receiver answered {error.code}") from None
        except urllib.error.URLError as error:
            raise OutlastError(f"the receiver cannot be reached: {error.reason}") from None
        except (OSError, http.client.HTTPException) as error:
            raise OutlastError(f"the receiver gave no answer ({type(error).__name__})") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and the event would count as delivered."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
