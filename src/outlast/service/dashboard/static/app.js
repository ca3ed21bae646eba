// Choosing the page from the address, and polling it. A page is `{title, element, refresh}`.

import { key, Refused } from "./api.js";
import { comparePage } from "./compare.js";
import { empty, h } from "./dom.js";
import { listPage } from "./list.js";
import { runPage } from "./run.js";

const POLL_MS = 2000;
const [main, trail, problem, forget] = ["main", "#trail", "#problem", "#forget"].map((s) => document.querySelector(s));
let page, timer, busy, again;

function open() {
  const query = new URLSearchParams(location.hash.slice(1));
  page?.close?.();
  if (query.has("run")) page = runPage(query.get("run"), query.get("tab"), poll);
  else if (query.has("compare")) page = comparePage([...new Set(query.getAll("compare"))], poll);
  else page = listPage(poll);
  document.title = `${page.title} · outlast`;
  trail.replaceChildren(h("a", { href: "#" }, "Runs"), page.title === "Runs" ? "" : h("span", page.title));
  forget.hidden = !key.get();
  main.replaceChildren(empty("Loading…"));
  poll();
}

/** Refresh now, and then every few seconds. One page never has two refreshes under way. */
async function poll() {
  const current = page;
  if (!current) return;
  if (busy === current) return void (again = true);
  clearTimeout(timer);
  [busy, again] = [current, false];
  const began = performance.now();
  const error = await Promise.resolve(!document.hidden && current.refresh()).then(
    () => null,
    (error) => error,
  );
  if (current !== page) return;
  busy = null;
  if (error?.status === 401) return askForKey();
  problem.textContent = error && current.element.isConnected ? describe(error) : "";
  if (!current.element.isConnected) main.replaceChildren(error ? empty(describe(error)) : current.element);
  const wait = Math.max(POLL_MS, 4 * (performance.now() - began), 1000 * (error?.waitSeconds ?? 0));
  timer = setTimeout(poll, again && !error ? 0 : wait);
}

function describe(error) {
  if (error instanceof Refused) return error.message;
  console.error(error);
  return "The server does not answer. Trying again.";
}

function askForKey() {
  const refused = key.get();
  key.forget();
  page.close?.();
  [page, forget.hidden, problem.textContent] = [null, true, ""];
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
