// The dashboard's entry point. It chooses a page from the address, and refreshes that page every few seconds.
//
// A page is `{title, element, refresh, close}`. `refresh` fetches data and updates `element`, and `close` is optional.
// A page is given `poll`, which it calls to be refreshed at once.

import { addressParams } from "./address.js";
import { RefusedError, userKey } from "./api.js";
import { emptyNote, h } from "./dom.js";
import { formatClock } from "./format.js";
import { comparePage } from "./pages/compare.js";
import { listAddress, listPage } from "./pages/list.js";
import { runPage } from "./pages/run.js";
import { scalingPage } from "./pages/scaling.js";
import { teamPage } from "./pages/team.js";
import { refreshAccount } from "./team.js";

const POLL_MS = 2000;
const SILENCE_MS = 3000;

const main = document.querySelector("main");
const breadcrumbs = document.querySelector("#trail");
const banner = document.querySelector("#problem");
const account = document.querySelector("#account");
const forgetButton = document.querySelector("#forget");

let page; // null while the user is asked for a key
let pageBeingRefreshed;
let wantsAnotherRefresh;
let pollTimer;
let silenceTimer;
let lastAnswerTime;

function pageForAddress() {
  const params = addressParams();
  if (params.has("run")) return runPage(params.get("run"), poll);
  if (params.has("compare")) return comparePage([...new Set(params.getAll("compare"))], poll);
  if (params.has("scaling")) return scalingPage(poll);
  if (params.has("team")) return teamPage();
  return listPage(poll);
}

/** Close the current page, and open the one that the address names. */
function openPage() {
  page?.close?.();
  page = pageForAddress();
  document.title = `${page.title} · outlast`;
  const linkToList = page.title === "Runs" ? "" : h("a", { href: listAddress() }, "Runs");
  breadcrumbs.replaceChildren(linkToList, h("span", page.title));
  forgetButton.hidden = !userKey.get();
  main.replaceChildren(emptyNote("Loading…"));
  poll();
}

/** Refresh the page now, and schedule the next refresh. One page never has two refreshes under way. */
async function poll() {
  const current = page;
  if (!current) return;
  if (pageBeingRefreshed === current) {
    wantsAnotherRefresh = true;
    return;
  }
  clearTimeout(pollTimer);
  clearTimeout(silenceTimer);
  pageBeingRefreshed = current;
  wantsAnotherRefresh = false;
  const began = performance.now();
  const isTabVisible = !document.hidden;
  silenceTimer = setTimeout(() => showBanner("The server does not answer yet."), SILENCE_MS);
  let error = null;
  try {
    await Promise.all(isTabVisible ? [current.refresh(), refreshAccount(account)] : []);
  } catch (caught) {
    error = caught;
  }
  if (current !== page) return;
  clearTimeout(silenceTimer);
  pageBeingRefreshed = null;
  if (error?.status === 401) return askForKey();
  if (isTabVisible) showResult(current, error);
  pollTimer = setTimeout(poll, pauseMs(performance.now() - began, error));
}

/** Show a page after its first good refresh. An error replaces a page that is not shown yet, or else goes above it. */
function showResult(current, error) {
  const isShown = current.element.isConnected;
  if (!error) lastAnswerTime = Date.now() / 1000;
  showBanner(error && isShown ? describeError(error) : "");
  if (!isShown) main.replaceChildren(error ? emptyNote(describeError(error)) : current.element);
}

/** Return the time until the next refresh. It is longer after a slow refresh, or if the server has asked us to wait. */
function pauseMs(refreshMs, error) {
  if (wantsAnotherRefresh && !error) return 0;
  const restAfterSlowRefresh = Math.min(4 * refreshMs, 5 * POLL_MS);
  return Math.max(POLL_MS, restAfterSlowRefresh, 1000 * (error?.waitSeconds ?? 0));
}

/** Show a problem above the page, and dim the page's old data. An empty text takes the banner away. */
function showBanner(text) {
  const isStale = Boolean(text && page?.element.isConnected);
  banner.textContent = isStale ? `${text} This page is as it was at ${formatClock(lastAnswerTime)}.` : text;
  main.classList.toggle("stale", isStale);
}

/** Return a sentence for the user about an error. One that is not about the network is a bug, and is also logged. */
function describeError(error) {
  if (error instanceof RefusedError) return error.message;
  const isNetworkError = error instanceof DOMException || /fetch|network|load failed/i.test(error.message);
  if (!isNetworkError) console.error(error);
  return "The server does not answer. Trying again.";
}

/** Replace the page with a form that asks for the user's key. */
function askForKey() {
  const wasKeyRefused = Boolean(userKey.get());
  userKey.forget();
  page.close?.();
  page = null;
  forgetButton.hidden = true;
  showBanner("");
  refreshAccount(account);
  const input = h("input", {
    type: "password",
    autocomplete: "current-password",
    ariaLabel: "Key",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    userKey.set(input.value.trim());
    openPage();
  };
  const note = wasKeyRefused ? h("p.bad", "That key was refused.") : h("p.quiet", "It is kept in this tab only.");
  main.replaceChildren(
    h("form.card.key", { onsubmit }, h("h1", "Enter your key"), note, input, h("button.primary", "Open")),
  );
  input.focus();
}

forgetButton.onclick = () => {
  userKey.forget();
  openPage();
};
addEventListener("hashchange", openPage);
document.addEventListener("visibilitychange", poll);
openPage();
