// Building and updating elements. Text only ever becomes text nodes: nothing here or elsewhere parses HTML.

import { scoreParts } from "./format.js";

const propertiesOf = new WeakMap();
const renderedDataOf = new WeakMap();

/**
 * Return a new element, as in `h("a.quiet", {href}, "text")`: its tag and classes, optional properties, and children.
 * Children may be in nested lists. Those that are null, undefined or false are left out.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const hasProperties = children[0]?.constructor === Object;
  const { style, ...properties } = hasProperties ? children.shift() : {};
  if (classes.length) element.className = classes.join(" ");
  Object.assign(element, properties);
  Object.assign(element.style, style);
  propertiesOf.set(element, properties);
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child);
  }
  return element;
}

/** Return a new SVG element with these attributes and children. */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  propertiesOf.set(element, {});
  element.append(...children.flat(Infinity));
  return element;
}

/**
 * Make the children of `parent` match what `build` returns, unless `data` is the same as at the last call.
 * Elements that are still wanted are kept, with their selection, focus and scrolling.
 */
export function render(parent, data, build) {
  const encoded = JSON.stringify(data);
  if (renderedDataOf.get(parent) === encoded) return;
  renderedDataOf.set(parent, encoded);
  patchChildren(parent, h("div", [build()]));
}

/** Give `parent` the children of `model`. Old children are reused by `key`, or else in order by tag and first class. */
function patchChildren(parent, model) {
  const kindOf = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.key}`;
  const unusedByKind = Map.groupBy(parent.childNodes, kindOf);
  const pairs = [...model.childNodes].map((wanted) => [unusedByKind.get(kindOf(wanted))?.shift(), wanted]);
  for (const unused of [...unusedByKind.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const [existing, wanted] of pairs) {
    if (existing === next) next = next.nextSibling;
    else parent.insertBefore(existing ?? wanted, next);
    if (existing) patchNode(existing, wanted);
  }
}

/** Change an existing node, only where it differs, to match `wanted` and its children. */
function patchNode(existing, wanted) {
  if (wanted instanceof Text) {
    if (existing.data !== wanted.data) existing.data = wanted.data;
    return;
  }
  for (const name of existing.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) existing.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (existing.getAttribute(name) === value) continue;
    // The content security policy allows a style to be set as a property, and not as an attribute.
    if (name === "style") existing.style.cssText = value;
    else existing.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(propertiesOf.get(wanted))) {
    if (existing[name] !== value) existing[name] = value;
  }
  patchChildren(existing, wanted);
}

/**
 * Return a table that scrolls sideways. A heading or cell is text, an element, or a finished `th` or `td`.
 * With `rowKeys`, `render` knows a row again when it has moved.
 */
export function table(headings, rows, rowKeys = []) {
  const asCell = (tag) => (content) => (content instanceof HTMLTableCellElement ? content : h(tag, content));
  const head = h("thead", h("tr", headings.map(asCell("th"))));
  const bodyRows = rows.map((row, index) => h("tr", { key: rowKeys[index] }, row.map(asCell("td"))));
  return h("div.scrolls", h("table", head, h("tbody", bodyRows)));
}

export const statePill = (state) => h(`span.pill.${state}`, state.replaceAll("_", " "));
export const emptyNote = (...text) => h("p.empty", text);
export const colorSwatch = (color) => h("span.swatch", { style: { background: color } });
export const section = (title, content) => h("section.card", h("h2", title), content);

/** Return a score with its 95% interval under it. A score that was not finite is stored as null. */
export function scoreCell(score, interval) {
  const { value, range } = scoreParts(score === null ? "NaN" : score, interval);
  return h("span", value, range && h("small.below", range));
}

export function labelledSelect(label, values, chosen, onchange) {
  const options = values.map((value) => h("option", { key: value, selected: value === chosen }, value));
  return h("label.quiet", label, h("select", { onchange }, options));
}

export function progressBar(step, steps) {
  const percent = Math.min(100, (100 * step) / steps);
  return h("span.bar", h("span", { style: { width: `${percent}%` } }));
}
