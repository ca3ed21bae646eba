// The parts of other pages that only a team's server has: who is signed in, and what they may do to a run.

import { attempt } from "./actions.js";
import { link } from "./address.js";
import { callApi, nullIfNotFound, saveAs, userKey } from "./api.js";
import { h, render } from "./dom.js";
import { formatBalance, formatDuration } from "./format.js";

const CHECK_TIMEOUT_MS = 3_600_000;

/** Show the signed-in user and their balance in `element`. A dashboard with no accounts leaves it empty. */
export async function refreshAccount(element) {
  const user = userKey.get() ? await callApi("me").catch(nullIfNotFound) : null;
  render(element, user, () => {
    if (!user) return null;
    const title = `${formatDuration(user.reserved_seconds)} reserved`;
    return [
      user.admin && h("a", { href: link({ team: "" }) }, "Team"),
      h("b", user.name),
      h("span.quiet", { title }, `${formatBalance(user.balance_seconds)} left`),
    ];
  });
}

/** Return a run's Cancel, Change and Requeue `buttons`, and the function that refreshes them from a status. */
export function runActions(runId, poll) {
  const buttons = h("div.tools");

  async function send(verb, route, body) {
    const isDone = await attempt(`The request to ${verb} ${runId}`, () => callApi(`runs/${runId}/${route}`, body));
    poll();
    return isDone;
  }

  async function cancel() {
    if (confirm("Cancel this run? It saves first, and can be requeued.")) await send("cancel", "cancel", {});
  }

  /** Return a form that requeues the run, with a field for a new total of `budget.time`. */
  function requeueForm(label, currentTime, required) {
    const onsubmit = async (event) => {
      event.preventDefault();
      const form = event.target;
      if (await send(label.toLowerCase(), "requeue", { time: form.time.value.trim() || null })) form.reset();
    };
    const input = h("input", { type: "text", name: "time", size: 7, placeholder: currentTime, required });
    return h("form.tools", { onsubmit }, h("label.quiet", "Total time", input), h("button", label));
  }

  function refresh({ run, state, position, cancelled, freed, settings: { budget } }) {
    render(buttons, [run, state, Boolean(position), cancelled, freed, budget], () => {
      if (!run) return null; // Only a server's status has the field `run`.
      const canContinue = ["stopped", "failed", "out_of_budget"].includes(state) && !freed;
      const isUnfinished = ["queued", "running"].includes(state);
      return [
        position && requeueForm("Change", budget.time, true),
        canContinue && requeueForm("Requeue", budget.time, state === "out_of_budget"),
        isUnfinished && h("button", { disabled: cancelled, onclick: cancel }, "Cancel"),
      ];
    });
  }

  return { buttons, refresh };
}

/** Return a button that downloads an export as a zip file, through a link that the server makes for one use. */
export function downloadExportButton(runId, name) {
  async function downloadChecked() {
    // The server answers only once it has read the whole export, and checked its hashes.
    const route = `runs/${runId}/exports/${encodeURIComponent(name)}`;
    saveAs((await callApi(route, {}, { timeoutMs: CHECK_TIMEOUT_MS })).path);
  }

  const onclick = async ({ target: button }) => {
    Object.assign(button, { disabled: true, textContent: "Checking…" });
    await attempt(`The request to download ${name}`, downloadChecked);
    Object.assign(button, { disabled: false, textContent: "Download" });
  };
  return h("button", { onclick, ariaLabel: `Download ${name}` }, "Download");
}
