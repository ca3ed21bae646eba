// Building elements. Text only ever becomes text nodes: nothing here or elsewhere parses HTML.

/** `h("a.quiet", {href}, ...children)`. Properties are optional; null and false children are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const { style, ...properties } = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.className = classes.join(" ");
  Object.assign(element, properties);
  Object.assign(element.style, style);
  for (const child of present(rest)) element.append(child);
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const shown = new WeakMap();

/** Rebuild `parent` only when `data` has changed, so that polling keeps selections, focus and scrolling. */
export function fill(parent, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(parent) === key) return;
  shown.set(parent, key);
  parent.replaceChildren(...present([build()]));
}

/** Headings and cells are text, elements, or finished `th` and `td`. */
export function table(headings, rows) {
  const cell = (tag) => (content) => (content instanceof HTMLTableCellElement ? content : h(tag, content));
  const body = rows.map((row) => h("tr", row.map(cell("td"))));
  return h("div.scrolls", h("table", h("thead", h("tr", headings.map(cell("th")))), h("tbody", body)));
}

export const pill = (state) => h(`span.pill.${state}`, state.replaceAll("_", " "));
export const empty = (...text) => h("p.empty", text);
export const swatch = (color) => h("span.swatch", { style: { background: color } });
export const link = (pairs) => `#${new URLSearchParams(pairs)}`;

export function bar(step, steps) {
  return h("span.bar", h("span", { style: { width: `${Math.min(100, (100 * step) / steps)}%` } }));
}
