// Choosing the page from the address, and polling it. A page is `{title, element, refresh}`.

import { address } from "./address.js";
import { key, Refused } from "./api.js";
import { comparePage } from "./compare.js";
import { empty, h } from "./dom.js";
import { listAddress, listPage } from "./list.js";
import { runPage } from "./run.js";
import { scalingPage } from "./scaling.js";
import { refreshAccount, teamPage } from "./team.js";
import { clock } from "./text.js";

const POLL_MS = 2000;
const SILENCE_MS = 3000;
const [main, trail, problem, account, forget] = ["main", "#trail", "#problem", "#account", "#forget"].map((s) =>
  document.querySelector(s),
);
let page, timer, silence, busy, again, answered;

function open() {
  const query = address();
  page?.close?.();
  if (query.has("run")) page = runPage(query.get("run"), poll);
  else if (query.has("compare")) page = comparePage([...new Set(query.getAll("compare"))], poll);
  else if (query.has("scaling")) page = scalingPage(poll);
  else page = query.has("team") ? teamPage() : listPage(poll);
  document.title = `${page.title} · outlast`;
  trail.replaceChildren(page.title === "Runs" ? "" : h("a", { href: listAddress() }, "Runs"), h("span", page.title));
  forget.hidden = !key.get();
  main.replaceChildren(empty("Loading…"));
  poll();
}

/** Refresh now, and then every few seconds. One page never has two refreshes under way. */
async function poll() {
  const current = page;
  if (!current) return;
  if (busy === current) return void (again = true);
  [timer, silence].forEach((each) => clearTimeout(each));
  [busy, again] = [current, false];
  const [began, isSeen] = [performance.now(), !document.hidden];
  silence = setTimeout(() => warn("The server does not answer yet."), SILENCE_MS);
  const error = await Promise.all(isSeen ? [current.refresh(), refreshAccount(account)] : []).then(
    () => null,
    (error) => error,
  );
  if (current !== page) return;
  clearTimeout(silence);
  busy = null;
  if (error?.status === 401) return askForKey();
  if (isSeen) {
    if (!error) answered = Date.now() / 1000;
    warn(error && current.element.isConnected ? describe(error) : "");
    if (!current.element.isConnected) main.replaceChildren(error ? empty(describe(error)) : current.element);
  }
  const rest = Math.min(4 * (performance.now() - began), 5 * POLL_MS);
  timer = setTimeout(poll, again && !error ? 0 : Math.max(POLL_MS, rest, 1000 * (error?.waitSeconds ?? 0)));
}

function warn(text) {
  const isStale = Boolean(text && page?.element.isConnected);
  problem.textContent = isStale ? `${text} This page is as it was at ${clock(answered)}.` : text;
  main.classList.toggle("stale", isStale);
}

function describe(error) {
  if (error instanceof Refused) return error.message;
  if (!(error instanceof DOMException) && !/fetch|network|load failed/i.test(error.message)) console.error(error);
  return "The server does not answer. Trying again.";
}

function askForKey() {
  const refused = key.get();
  key.forget();
  page.close?.();
  [page, forget.hidden] = [null, true];
  warn("");
  refreshAccount(account);
  const input = h("input", { type: "password", autocomplete: "current-password", ariaLabel: "Key" });
  Object.assign(input, { required: true, pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    key.set(input.value.trim());
    open();
  };
  const words = refused ? h("p.bad", "That key was refused.") : h("p.quiet", "It is kept in this tab only.");
  main.replaceChildren(
    h("form.card.key", { onsubmit }, h("h1", "Enter your key"), words, input, h("button.primary", "Open")),
  );
  input.focus();
}

forget.onclick = () => (key.forget(), open());
addEventListener("hashchange", open);
addEventListener("unhandledrejection", (event) => (problem.textContent = describe(event.reason)));
document.addEventListener("visibilitychange", poll);
open();
