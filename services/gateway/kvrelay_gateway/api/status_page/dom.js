// Formats values, and builds and updates the page's elements.

const SVG_TAGS = ["svg", "path"];
const byId = id => document.getElementById(id);
const duration = ms => ms < 1000 ? `${Math.max(0, ms).toFixed(0)} ms` : `${(ms / 1000).toFixed(1)} s`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Describes an element. Names come from users, so they go in as text and never as markup.
function h(tag, attributes, ...children) {
  return {tag, attributes, children: children.flat().filter(child => child || child === 0)};
}

// Changes only what differs, so that a refresh keeps the selection, the focus and the scroll.
function patch(parent, wanted) {
  const keys = wanted.map((item, index) => item.attributes?.["data-key"] ?? `${item.tag} ${index}`);
  const kept = new Map();
  for (const node of [...parent.childNodes]) keys.includes(node.key) ? kept.set(node.key, node) : node.remove();
  wanted.forEach((item, index) => {
    const node = kept.get(keys[index]) ?? Object.assign(create(item), {key: keys[index]});
    kept.delete(node.key);
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
    if (!item.tag) {
      if (node.data !== `${item}`) node.data = item;
      return;
    }
    for (const name of node.getAttributeNames()) if (!(name in item.attributes)) node.removeAttribute(name);
    for (const [name, value] of Object.entries(item.attributes)) {
      if (node.getAttribute(name) !== `${value}`) node.setAttribute(name, value);
    }
    patch(node, item.children);
  });
}

function create({tag}) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

const withCode = text => text.split("`").map((part, index) => index % 2 ? h("code", {}, part) : part);

function bar(color, start, length, attributes = {}) {
  return h("span", {style: `background: var(--${color}); left: ${start * 100}%; width: ${length * 100}%`, ...attributes});
}

function table(headings, rows, whenEmpty) {
  if (!rows.length) return h("p", {class: "faint"}, whenEmpty);
  const row = (tag, key, cells) => h("tr", {"data-key": key}, cells.map(cell => h(tag, {}, cell)));
  return h("div", {class: "scroll"}, h("table", {}, row("th", "", headings), rows.map(([key, ...cells]) => row("td", key, cells))));
}
