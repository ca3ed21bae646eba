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

async function request(route, query) {
  const headers = key.get() ? { Authorization: `Bearer ${key.get()}` } : {};
  const response = await fetch(`api/dashboard/${route}?${new URLSearchParams(query)}`, { headers });
  if (!response.ok) throw new Refused(response, (await response.json().catch(() => ({}))).detail);
  return response;
}

export const get = async (route, query) => (await request(route, query)).json();

/** A plain link could not carry the key. */
export async function download(route, query, name) {
  const href = URL.createObjectURL(await (await request(route, query)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
