// Requests to the server. The user's key stays in this tab, and travels only in a header.

const STORAGE_NAME = "outlast-key";
const TIMEOUT_MS = 120_000;

export const userKey = {
  get: () => sessionStorage.getItem(STORAGE_NAME),
  set: (value) => sessionStorage.setItem(STORAGE_NAME, value),
  forget: () => sessionStorage.removeItem(STORAGE_NAME),
};

/** The server answered with an error. `waitSeconds` is how long it has asked us to wait before asking again. */
export class RefusedError extends Error {
  constructor(response, detail) {
    super(typeof detail === "string" ? detail : `The server answered ${response.status}.`);
    this.status = response.status;
    this.waitSeconds = Number(response.headers.get("Retry-After")) || 0;
  }
}

/** Send a request to a path under /api, with the key if there is one. Throw RefusedError unless it succeeds. */
async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (userKey.get()) headers.Authorization = `Bearer ${userKey.get()}`;
  const response = await fetch(`api/${path}`, { headers, ...options });
  if (!response.ok) {
    const problem = await response.json().catch(() => ({}));
    throw new RefusedError(response, problem.detail);
  }
  return response;
}

const dashboardPath = (route, query) => `dashboard/${route}?${new URLSearchParams(query)}`;

/** Call any route under /api, and return its JSON. With a `body`, the request is a POST. */
export async function callApi(path, body, { timeoutMs = TIMEOUT_MS } = {}) {
  const options = { signal: AbortSignal.timeout(timeoutMs) };
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  const response = await request(path, options);
  return response.json();
}

/** Return the JSON of one of the dashboard's own routes. */
export const getData = (route, query) => callApi(dashboardPath(route, query));

/** For `.catch`: turn a 404 into null, and pass on any other error. */
export function nullIfNotFound(error) {
  if (error.status === 404) return null;
  throw error;
}

/** Make the browser download an address as a file. */
export function saveAs(href, fileName = "") {
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
}

/** Download one of the dashboard's routes as a file. It is fetched first, since a link cannot carry the key. */
export async function download(route, query, fileName) {
  const response = await request(dashboardPath(route, query));
  const href = URL.createObjectURL(await response.blob());
  saveAs(href, fileName);
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
