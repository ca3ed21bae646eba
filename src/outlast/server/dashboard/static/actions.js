// What the user asks for with a button. Unlike a refresh, an action is never repeated, so its failure must be seen.

import { RefusedError } from "./api.js";
import { h } from "./dom.js";

const REFUSAL_MS = 20_000;
const TOO_MANY_REQUESTS = 429;

const failure = document.querySelector("#failure");
let refusalTimer;

function dismiss() {
  clearTimeout(refusalTimer);
  failure.replaceChildren();
}

/**
 * Run `action`, and return whether it succeeded. If not, say so above every page, with `request` as the subject.
 * A refusal goes after a while, since nothing is left to do. A request that did not get through stays until dismissed.
 */
export async function attempt(request, action) {
  dismiss();
  try {
    await action();
    return true;
  } catch (error) {
    const wasAnswered = error instanceof RefusedError;
    const wasRefused = wasAnswered && error.status < 500 && error.status !== TOO_MANY_REQUESTS;
    let text = `${request} was not sent, or got no answer. Try again once the server is back.`;
    if (wasAnswered) text = `${request} ${wasRefused ? "was refused" : "failed"}. ${error.message}`;
    dismiss();
    failure.append(h("span", text), h("button", { onclick: dismiss }, "Dismiss"));
    if (wasRefused) refusalTimer = setTimeout(dismiss, REFUSAL_MS);
    return false;
  }
}
