// Asks the gateway, and draws the page from its latest answer.

const REFRESH_MS = 1000;
const STALE_MS = 3000;
const TIMEOUT_MS = 10_000;
const KEY_ITEM = "kvrelay-api-key";
// The last answer, and when it came.
let latest = null;
let answeredAt = performance.now();
// Why the last call failed, if it did.
let failure = "";
// What the gateway said of the request that was looked up.
let found = [];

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

function verdict({name, health, problems: [first, ...others]}) {
  return `${name} is ${health}. ${first}${others.length ? ` See ${counted(others.length, "more problem")} below.` : ""}`;
}

function headline() {
  const ageMs = performance.now() - answeredAt;
  const warning = failure || (ageMs > STALE_MS ? "The gateway does not answer." : "");
  if (warning) return {tone: "down", text: warning + (latest ? ` What is shown is ${Math.round(ageMs / 1000)} s old.` : ""), isStale: true};
  if (!latest) return {tone: "faint", text: ""};
  const {models, starting_workers: starting, registry_refusal: refusal, registry_reachable: isReachable} = latest.fleet;
  const unwell = models.filter(model => model.health !== "healthy");
  const startNews = starting.length ? ` ${counted(starting.length, "worker")} starting.` : "";
  if (refusal) return {tone: "down", text: "The registry refuses this gateway's cluster token or TLS settings."};
  if (!isReachable) return {tone: "down", text: "The registry is down, so this may be out of date."};
  if (unwell.length) return {tone: unwell[0].health, text: unwell.map(verdict).join(" ")};
  if (models.length) return {tone: "healthy", text: (models.length > 1 ? "All models are healthy." : "The model is healthy.") + startNews};
  return startNews ? {tone: "degraded", text: startNews.trim()} : {tone: "down", text: "No worker has joined."};
}

function drawHeadline() {
  const {tone, text, isStale = false} = headline();
  byId("summary").className = tone;
  patch(byId("summary"), withCode(text));
  document.querySelector("main").classList.toggle("stale", isStale);
}

function draw() {
  drawHeadline();
  document.querySelector("main").hidden = !latest;
  if (!latest) return;
  const {fleet, trends} = latest;
  patch(byId("models"), fleet.models.map(model => modelSection(model, fleet, trends)));
  const lists = {...requestSections(fleet), found, handoffs: handoffSection(fleet), reasons: reasonSection(fleet)};
  for (const [id, content] of Object.entries(lists)) {
    // A list stands still while its text is selected, or the row would soon drop out of it.
    if (getSelection().isCollapsed || !byId(id).contains(getSelection().anchorNode)) patch(byId(id), content);
  }
}

// Returns the status and the JSON. A key that no header could hold is just a wrong one.
async function ask(path, key) {
  const headers = key ? {authorization: `Bearer ${key.replace(/[^ -~]/g, "?")}`} : {};
  const response = await fetch(path, {headers, signal: AbortSignal.timeout(TIMEOUT_MS)});
  return [response.status, await response.json()];
}

async function lookUp(key) {
  const id = byId("lookup").value.trim().slice(0, 200);
  if (!id) return [];
  const [status, answer] = await ask(`requests?id=${encodeURIComponent(id)}`, key);
  return status === 200 ? requestRows(answer.requests, () => true) : [h("p", {}, answer.error.message)];
}

async function refresh() {
  const key = byId("key").value.trim();
  try {
    const [[status, fleet], [, trends], rows] = await Promise.all([ask("fleet", key), ask("trends", key), lookUp(key)]);
    byId("login").hidden = status !== 401;
    if (status === 200) {
      latest = {fleet, trends};
      found = rows;
      answeredAt = performance.now();
      failure = "";
      if (key) sessionStorage.setItem(KEY_ITEM, key);
    } else if (status === 401) failure = key ? "That API key is wrong." : "The gateway wants its API key.";
    else failure = `The gateway answers with status ${status}.`;
  } catch {
    failure = "The gateway does not answer.";
  }
  draw();
}

function keepRefreshing() {
  refresh().finally(() => setTimeout(keepRefreshing, REFRESH_MS));
}

function toggle(target) {
  const row = target.closest("#running .request, #slowest .request, #failures .request, #requests .request");
  if (target.matches(".tiles button")) openedWorkers.delete(target.key) || openedWorkers.add(target.key);
  else if (row && getSelection().isCollapsed) toggleRow(row.parentNode.id, row.key, latest.fleet);
  draw();
}

// A link to /#id=ID goes straight to that request.
async function followLink() {
  const id = new URLSearchParams(location.hash.slice(1)).get("id");
  if (!id) return;
  byId("lookup").value = id;
  await refresh();
  byId("search").scrollIntoView();
}

document.querySelector("main").onclick = ({target}) => toggle(target);
document.querySelector("main").onkeydown = ({key, target}) => { if (key === "Enter" && target.matches(".request")) toggle(target); };
for (const form of document.forms) form.onsubmit = () => { refresh(); return false; };
onhashchange = followLink;
byId("key").value = sessionStorage.getItem(KEY_ITEM) ?? "";
patch(byId("legend"), legend());
followLink();
setInterval(drawHeadline, REFRESH_MS / 2);
keepRefreshing();
