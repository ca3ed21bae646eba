// What a page shows is kept in the part of its address after `#`, so that the address can be shared.

/** Return the parameters in the current address. */
export const addressParams = () => new URLSearchParams(location.hash.slice(1));

/** Return a link to the page that has these parameters. */
export const link = (params) => `#${new URLSearchParams(params)}`;

/** Return a parameter of the address as a whole number, or null if it is not one. */
export function integerParam(name) {
  const text = addressParams().get(name);
  return /^\d{1,15}$/.test(text) ? Number(text) : null;
}

/** Change parameters of the address without reopening the page. Null, false and "" remove one; a list repeats it. */
export function updateAddress(changes) {
  const params = addressParams();
  for (const [name, values] of Object.entries(changes)) {
    params.delete(name);
    for (const value of [values].flat()) {
      if (![null, false, ""].includes(value)) params.append(name, value);
    }
  }
  history.replaceState(null, "", link(params));
}
