// Asking the server. The key stays in this tab, and travels only in a header.

const KEY = "outlast-key";
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refused extends Error {
  constructor(response, detail) {
    super(typeof detail === "string" ? detail : `The server answered ${response.status}.`);
    this.status = response.status;
    this.waitSeconds = Number(response.headers.get("Retry-After")) || 0;
  }
}

const PATIENCE_MS = 120_000;

async function request(path, options) {
  const headers = { "Content-Type": "application/json", ...(key.get() && { Authorization: `Bearer ${key.get()}` }) };
  const response = await fetch(`api/${path}`, { headers, ...options });
  if (!response.ok) throw new Refused(response, (await response.json().catch(() => ({}))).detail);
  return response;
}

const ours = (route, query) => `dashboard/${route}?${new URLSearchParams(query)}`;
/** A route of the team's server. With a `body`, a POST. */
export const ask = async (path, body) =>
  (
    await request(path, {
      signal: AbortSignal.timeout(PATIENCE_MS),
      ...(body && { method: "POST", body: JSON.stringify(body) }),
    })
  ).json();
export const get = (route, query) => ask(ours(route, query));
export const save = (href, name = "") => Object.assign(document.createElement("a"), { href, download: name }).click();

/** A plain link could not carry the key. */
export async function download(route, query, name) {
  const href = URL.createObjectURL(await (await request(ours(route, query))).blob());
  save(href, name);
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
