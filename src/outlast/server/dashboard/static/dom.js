// Building elements. Text only ever becomes text nodes: nothing here or elsewhere parses HTML.

const given = new WeakMap();

/** `h("a.quiet", {href}, ...children)`. Properties are optional; null and false children are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const { style, ...properties } = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.className = classes.join(" ");
  Object.assign(element, properties);
  Object.assign(element.style, style);
  given.set(element, properties);
  for (const child of present(rest)) element.append(child);
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const shown = new WeakMap();

/** Bring `parent` up to date if `data` has changed. What is the same stays, with its selection, focus and scrolling. */
export function fill(parent, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(parent) === key) return;
  shown.set(parent, key);
  patchChildren(parent, h("div", [build()]));
}

/** Children are paired by their `key` property, or else in order among those of their tag and first class. */
function patchChildren(parent, wanted) {
  const kindOf = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.key}`;
  const spare = Map.groupBy(parent.childNodes, kindOf);
  const pairs = [...wanted.childNodes].map((node) => [spare.get(kindOf(node))?.shift(), node]);
  for (const unused of [...spare.values()].flat()) unused.remove();
  let place = parent.firstChild;
  for (const [old, node] of pairs) {
    if (old === place) place = place.nextSibling;
    else parent.insertBefore(old ?? node, place);
    if (old) patch(old, node);
  }
}

function patch(old, node) {
  if (node instanceof Text) return void (old.data === node.data || (old.data = node.data));
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  // The content policy allows a style to be set as a property, and not as an attribute.
  for (const { name, value } of node.attributes)
    if (old.getAttribute(name) !== value)
      name === "style" ? (old.style.cssText = value) : old.setAttribute(name, value);
  for (const [name, value] of Object.entries(given.get(node))) if (old[name] !== value) old[name] = value;
  patchChildren(old, node);
}

/** Headings and cells are text, elements, or finished `th` and `td`. With `keys`, rows are known again when they move. */
export function table(headings, rows, keys = []) {
  const cell = (tag) => (content) => (content instanceof HTMLTableCellElement ? content : h(tag, content));
  const body = rows.map((row, at) => h("tr", { key: keys[at] }, row.map(cell("td"))));
  return h("div.scrolls", h("table", h("thead", h("tr", headings.map(cell("th")))), h("tbody", body)));
}

export const pill = (state) => h(`span.pill.${state}`, state.replaceAll("_", " "));
export const empty = (...text) => h("p.empty", text);
export const swatch = (color) => h("span.swatch", { style: { background: color } });
export const section = (title, content) => h("section.card", h("h2", title), content);

export function bar(step, steps) {
  return h("span.bar", h("span", { style: { width: `${Math.min(100, (100 * step) / steps)}%` } }));
}
