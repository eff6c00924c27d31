// The lists of requests, and the answer to "why was this one slow?".

// Each stage, as an activity on the decode worker `d`.
const STAGES = {
  gateway: () => "waiting in the gateway",
  earlier_workers: () => "on workers that lost, refused or passed it on",
  render: (s, d) => `tokenizing on ${d}`,
  prefill_queue: s => `waiting in the queue of ${s.peer}`,
  prefill: s => s.failed ? `waiting for ${s.peer}, which failed` : `computing the prompt${s.peer && ` on ${s.peer}`}`,
  queue: (s, d, r) => "offered_prefill_worker" in r ? `waiting on ${d} or ${r.offered_prefill_worker}` : `waiting on ${d}`,
  pull: (s, d) => s.failed ? `on a pull to ${d} that failed` : `pulling the KV to ${d}`,
  local_prefill: (s, d) => `computing the prompt on ${d}`,
  decode: (s, d) => `generating on ${d}`,
};
// A running request is listed once it is this old.
const LONG_MS = 2000;
const FAILURES_MS = 600_000;
// The row that shows its explanation. Its list stands still, or it would soon drop out.
let opened = null;

function allStages(r) {
  const own = [
    {name: "gateway", start_ms: 0, duration_ms: r.gateway_ms},
    {name: "earlier_workers", start_ms: r.gateway_ms, duration_ms: r.earlier_workers_ms},
  ];
  return [...own.filter(s => s.duration_ms >= 1), ...r.stages];
}

const activity = (s, r) => STAGES[s.name]?.(s, r.decode_workers.at(-1), r) ?? s.name;

function why(r) {
  const isRunning = r.outcome === "running";
  if (r.decode_workers.length && !r.stages.length) {
    const offered = "offered_prefill_worker" in r ? `, which was offered ${r.offered_prefill_worker} for its prefill,` : "";
    const worker = `${r.decode_workers.at(-1)}${offered}`;
    if (isRunning) return `${worker} has reported no token yet. None is reported of an unstreamed answer before its end, or by an attached worker.`;
    return `${worker} reported no stages.${r.outcome === "left" ? " Its log has them, under this id." : ""}`;
  }
  if (isRunning && r.silent_ms >= 2 * LONG_MS) return `It has had no token for ${duration(r.silent_ms)}.`;
  const [longest] = allStages(r).sort((a, b) => b.duration_ms - a.duration_ms);
  return longest ? `It spent ${duration(longest.duration_ms)} of ${duration(r.duration_ms)} ${activity(longest, r)}.` : "It reached no worker.";
}

function explanation(r) {
  const time = field => field in r && duration(r[field]);
  const facts = {
    "Waited": time("waiting_ms"), "Computed": time("computing_ms"), "First token": time("first_token_ms"),
    "Cached tokens": r.cached_tokens, "Route": r.route, "Began": new Date(r.began_unix_ms).toLocaleTimeString(),
    "X-Request-Id": r.client_request_id, "Trace": r.trace_id,
  };
  const step = s => h("li", {style: `border-color: var(--${s.name})`}, h("span", {}, duration(s.duration_ms)),
    activity(s, r) + (s.detail && s.detail !== s.peer ? ` (${s.detail})` : ""));
  return h("div", {class: "why"}, h("p", {}, why(r)), h("ul", {}, allStages(r).map(step)),
    h("small", {}, Object.entries(facts).filter(([, value]) => value).map(pair => pair.join(": ")).join(" · ")));
}

// Bars are to the scale of `mostMs`, so that a slow request stands out.
function requestRow(r, mostMs, isOpen) {
  const stages = allStages(r).map(s => bar(s.name, s.start_ms / mostMs, s.duration_ms / mostMs, {class: s.failed ? "failed" : ""}));
  const reasons = r.stages.filter(s => s.failed || s.name === "local_prefill").map(s => s.detail);
  const tokens = "prompt_tokens" in r && `${r.prompt_tokens} + ${r.completion_tokens} tokens`;
  const workers = [...r.prefill_workers.slice(-2), ...r.decode_workers.slice(-3)].join(" → ");
  const notes = [r.model, workers, tokens, ...new Set(reasons), r.error];
  const outcome = {left: "client left", running: "running"}[r.outcome] ?? `${r.status} ${r.outcome}`;
  return h("div", {class: `request ${r.outcome}`, "data-key": r.id, role: "button", tabindex: 0, "aria-expanded": isOpen},
    h("code", {}, r.id), h("b", {}, outcome), h("span", {}, duration(r.duration_ms)),
    h("div", {class: "track"}, bar("line", 0, r.duration_ms / mostMs), stages),
    h("small", {}, withCode(notes.filter(Boolean).join(" · "))), isOpen && explanation(r));
}

function requestRows(requests, isOpen) {
  const mostMs = Math.max(1, ...requests.map(r => r.duration_ms));
  return requests.map(r => requestRow(r, mostMs, isOpen(r)));
}

function requestLists(fleet) {
  const recent = new Set(fleet.requests.map(r => r.id));
  const lists = {
    running: fleet.running_requests.filter(r => r.duration_ms >= LONG_MS),
    slowest: fleet.slowest_requests,
    failures: fleet.failed_requests.filter(r => !recent.has(r.id) && fleet.time_unix_ms - r.began_unix_ms < FAILURES_MS),
    requests: fleet.requests,
  };
  return opened ? {...lists, [opened.list]: opened.requests} : lists;
}

function toggleRow(list, id, fleet) {
  const isOpen = opened?.list === list && opened.id === id;
  opened = isOpen ? null : {list, id, requests: requestLists(fleet)[list]};
}

function requestSections(fleet) {
  const titles = {
    running: `Longest without a token, of ${fleet.total_running_requests} running`,
    slowest: "Slowest of the last 10 minutes",
    failures: "Earlier failures",
    requests: "Latest",
  };
  return Object.fromEntries(Object.entries(requestLists(fleet)).map(([list, requests]) => {
    const isOpen = r => opened?.list === list && opened.id === r.id;
    const pause = requests.some(isOpen) ? ". Paused while a row is open" : "";
    return [list, requests.length ? [h("h3", {}, titles[list] + pause), ...requestRows(requests, isOpen)] : []];
  }));
}

const legend = () => Object.keys(STAGES).map(name => h("span", {style: `border-color: var(--${name})`}, name.replace("_", " ")));
