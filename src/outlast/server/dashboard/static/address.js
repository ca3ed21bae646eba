// What a page shows is in its address, so that the address can be sent.

export const address = () => new URLSearchParams(location.hash.slice(1));
export const link = (pairs) => `#${new URLSearchParams(pairs)}`;

/** A whole number of the address, or null. */
export const whole = (name) => (/^\d{1,15}$/.test(address().get(name)) ? Number(address().get(name)) : null);

/** Without opening the page anew. Null, false and the empty text are left out, and a list repeats its name. */
export function remember(changes) {
  const query = address();
  for (const [name, values] of Object.entries(changes)) {
    query.delete(name);
    for (const value of [values].flat()) if (![null, false, ""].includes(value)) query.append(name, value);
  }
  history.replaceState(null, "", link(query));
}
