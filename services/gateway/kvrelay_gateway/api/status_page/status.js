const REFRESH_MS = 1000;
// A larger pool is drawn as tiles, and only its troubled workers as cards.
const MOST_CARDS = 8;
const FEWEST_SAMPLES = 30;
const STAGES = ["render", "prefill", "queue", "pull", "local_prefill", "decode"];
const SVG_TAGS = ["svg", "path"];
const byId = id => document.getElementById(id);
const duration = ms => ms < 1000 ? `${Math.max(0, ms).toFixed(0)} ms` : `${(ms / 1000).toFixed(1)} s`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const openedWorkers = new Set();
let latest;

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

function plot(label, format, {interval_s}, lines) {
  const [values] = Object.values(lines);
  const most = Math.max(0, ...Object.values(lines).flat());
  const length = Math.max(FEWEST_SAMPLES, values.length);
  const path = ([color, series]) => {
    const points = series.flatMap((value, index) =>
      value === null ? [] : [`${length - series.length + index},${(1 - value / (most || 1)).toFixed(3)}`]);
    // Failures are bars, and the rest are lines. A lone point shows as a dot.
    const d = color === "down" ? points.map(point => `M${point}V1`).join("") : points.length ? `M${points.join("L")}h0` : "";
    return h("path", {d, style: `stroke: var(--${color})`});
  };
  const last = values.findLast(value => value !== null);
  const span = `over the last ${length * interval_s} s`;
  return h("figure", {title: `${label} ${span}`}, h("small", {}, label),
    h("b", {}, last === undefined ? "–" : format(last)), h("span", {class: "faint"}, most ? ` peak ${format(most)}` : ""),
    h("svg", {viewBox: `0 0 ${length - 1} 1`, preserveAspectRatio: "none", "aria-hidden": true}, Object.entries(lines).map(path)));
}

function plots(name, trends) {
  if (!Object.hasOwn(trends.models, name)) return null;
  const t = trends.models[name], failures = t.failures_per_s.map(value => value || null);
  return h("div", {class: "plots", "data-key": "plots"},
    plot("Requests a second", String, trends, {faint: t.requests_per_s, down: failures}),
    plot("First token", duration, trends, {first_token: t.first_token_ms}),
    plot("Between tokens", duration, trends, {pull: t.token_gap_ms}),
    plot("Met both goals", value => `${value}%`, trends, {faint: t.goals_met_percent}),
    plot("Requests at prefill", String, trends, {prefill: t.prefill_requests}),
    plot("Requests at decode", String, trends, {decode: t.decode_requests}));
}

const stateOf = w => "lost_for_s" in w ? "lost" : w.answers === false ? "silent" : w.state;
const cacheUse = w => 1 - (w.total_blocks ? w.free_blocks / w.total_blocks : 1);

function card(w, role) {
  const state = stateOf(w);
  const pulled = w.last_pull ? `, last from ${w.last_pull.prefill_worker} over ${w.last_pull.transport}` : "";
  const work = role === "prefill"
    ? `${w.queued_tokens} tokens queued${w.saturated ? ", saturated" : ""}, ${w.pinned_blocks} blocks pinned`
    : `${w.running_requests} running, ${counted(w.pulls, "pull")}${pulled}`;
  const borrowed = w.borrowed_blocks ? `, ${counted(w.borrowed_blocks, "block")} borrowed` : "";
  const details = state === "lost" ? [h("small", {}, `It went ${w.lost_for_s} s ago, without draining.`)] : [
    h("div", {class: "track", title: `${Math.round(100 * cacheUse(w))}% of its cache is in use`}, bar(role, 0, cacheUse(w))),
    h("small", {}, work + borrowed)];
  return h("div", {class: `card ${state}`, "data-key": w.id}, h("b", {}, w.id), ` ${state}`, details);
}

function tile(w, role, mostRequests) {
  const color = ["lost", "silent"].includes(stateOf(w)) ? "var(--down)"
    : `color-mix(in srgb, var(--${role}) ${15 + Math.round(85 * w.running_requests / mostRequests)}%, transparent)`;
  const title = `${w.id}: ${stateOf(w)}, ${counted(w.running_requests, "request")}`;
  return h("button", {"data-key": w.id, title, "aria-pressed": openedWorkers.has(w.id), style: `background: ${color}`});
}

function pool(role, model, workers) {
  const members = workers.filter(w => [role, "both"].includes(w.role));
  const isLarge = members.length > MOST_CARDS, mostRequests = Math.max(1, ...members.map(w => w.running_requests));
  const troubled = members.filter(w => stateOf(w) !== "ready").slice(0, MOST_CARDS);
  const shown = members.filter(w => !isLarge || troubled.includes(w) || openedWorkers.has(w.id));
  const hint = isLarge ? ". A stronger color is busier; click for details" : "";
  return h("div", {}, h("h3", {}, `${counted(model[`${role}_workers`], `${role} worker`)} ready${hint}`),
    isLarge && h("div", {class: "tiles", "data-key": "tiles"}, members.map(w => tile(w, role, mostRequests))),
    h("div", {class: "cards", "data-key": "cards"}, shown.map(w => card(w, role))));
}

function modelSection(model, fleet, trends) {
  const workers = [...fleet.workers, ...fleet.lost_workers].filter(w => w.models[0] === model.name)
    .sort((a, b) => a.id.localeCompare(b.id, "en", {numeric: true}));
  return h("section", {class: `model ${model.health}`, "data-key": model.name},
    h("h2", {}, model.name, h("span", {class: "pill"}, model.health)),
    h("ul", {class: "problems"}, model.problems.slice(0, MOST_CARDS).map(text => h("li", {}, withCode(text)))),
    plots(model.name, trends),
    h("div", {class: "pools", "data-key": "pools"}, pool("prefill", model, workers), pool("decode", model, workers)));
}

function requestRow(r) {
  const stages = r.stages.map(s => bar(s.name, s.start_ms / r.duration_ms, s.duration_ms / r.duration_ms,
    {class: s.failed ? "failed" : "", title: `${s.name} ${s.detail}: ${duration(s.duration_ms)}`}));
  const reasons = r.stages.filter(s => s.failed || s.name === "local_prefill").map(s => s.detail);
  const tokens = "prompt_tokens" in r && `${r.prompt_tokens} + ${r.completion_tokens} tokens`;
  const notes = [r.model, r.decode_workers.slice(-3).join(" → "), tokens, ...new Set(reasons), r.error];
  return h("div", {class: `request ${r.outcome}`, "data-key": r.id}, h("code", {}, r.id),
    h("b", {}, r.outcome === "left" ? "client left" : `${r.status} ${r.outcome}`), h("span", {}, duration(r.duration_ms)),
    h("div", {class: "track"}, stages), h("small", {}, withCode(notes.filter(Boolean).join(" · "))));
}

function requestSections({requests, failed_requests, time_unix_ms: now}) {
  const recent = new Set(requests.map(r => r.id));
  const earlier = failed_requests.filter(r => !recent.has(r.id) && now - r.began_unix_ms < 600_000);
  const legend = STAGES.map(stage => h("span", {style: `border-color: var(--${stage})`}, stage.replace("_", " ")));
  return {
    failures: earlier.length ? [h("h2", {}, "Earlier failures"), ...earlier.map(requestRow)] : [],
    requests: [h("h2", {}, "Recent requests"), h("small", {class: "legend"}, legend),
      ...requests.length ? requests.map(requestRow) : [h("p", {class: "faint"}, "This gateway has served none yet.")]],
  };
}

function handoffSection({handoffs, total_handoffs: total, time_unix_ms: now}) {
  const blocks = pin => pin.first_block_ids.slice(0, 8).join(", ") + (pin.blocks > 8 ? `, … (${pin.blocks})` : "");
  const rows = handoffs.slice(0, 20).map(pin => [pin.id, pin.request_id ?? pin.id, pin.owner + (pin.is_loan ? " (a loan)" : ""), pin.claimant ?? "none yet",
    blocks(pin), pin.tokens, duration(now - pin.pinned_at_unix_ms), duration(pin.deadline_unix_ms - now)]);
  return [h("h2", {}, total > rows.length ? `Pinned now: ${rows.length} of ${total} handoffs` : "Pinned now"),
    table(["Request", "Owner", "Claimant", "Blocks", "Tokens", "Pinned for", "Expires in"], rows, "Nothing is pinned.")];
}

function reasonSection({workers}) {
  const kinds = {fallbacks: "fallback", failed_loans: "failed loan", local_prefills: "local by choice", migrations: "moved stream"};
  const rows = Object.entries(kinds).flatMap(([field, kind]) => {
    const counts = workers.flatMap(w => Object.entries(w[field]).map(([reason, count]) => ({reason, count, id: w.id})));
    return [...Map.groupBy(counts, item => item.reason)].sort().map(([reason, items]) => [
      kind + reason, h("span", {class: field === "fallbacks" ? "failed" : ""}, kind), reason,
      items.reduce((sum, item) => sum + item.count, 0), items.length > 2 ? `${items.length} workers` : items.map(item => item.id).join(", ")]);
  });
  return [h("h2", {}, "Fallbacks, failed loans, local prefills and moved streams"), table(["Kind", "Reason", "Prompts", "On"], rows, "None.")];
}

function summarize(tone, text, isStale = false) {
  byId("summary").className = tone;
  patch(byId("summary"), [text]);
  document.querySelector("main").classList.toggle("stale", isStale);
}

function draw(fleet, trends) {
  const unwell = fleet.models.filter(model => model.health !== "healthy");
  if (!fleet.registry_reachable) summarize("down", "The registry is down, so this may be out of date.");
  else if (unwell.length) summarize(unwell[0].health, unwell.map(model => `${model.name} is ${model.health}.`).join(" "));
  else if (fleet.models.length) summarize("healthy", fleet.models.length > 1 ? "All models are healthy." : "The model is healthy.");
  else summarize("down", "No worker has joined.");
  patch(byId("models"), fleet.models.map(model => modelSection(model, fleet, trends)));
  const lists = {...requestSections(fleet), handoffs: handoffSection(fleet), reasons: reasonSection(fleet)};
  for (const [id, content] of Object.entries(lists)) {
    // A list stands still while its text is selected, or the row would soon drop out of it.
    if (getSelection().isCollapsed || !byId(id).contains(getSelection().anchorNode)) patch(byId(id), content);
  }
}

async function refresh() {
  const key = byId("key").value, headers = key ? {authorization: `Bearer ${key}`} : {};
  try {
    const responses = await Promise.all(["fleet", "trends"].map(path => fetch(path, {headers, signal: AbortSignal.timeout(10_000)})));
    byId("login").hidden = responses[0].status !== 401;
    if (byId("login").hidden) draw(...latest = await Promise.all(responses.map(response => response.json())));
    else summarize("degraded", "The gateway wants its API key.", true);
  } catch {
    summarize("down", "The gateway does not answer.", true);
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("login").onsubmit = () => false;
byId("models").onclick = ({target}) => {
  if (!target.matches(".tiles button")) return;
  if (!openedWorkers.delete(target.key)) openedWorkers.add(target.key);
  draw(...latest);
};
refresh();
