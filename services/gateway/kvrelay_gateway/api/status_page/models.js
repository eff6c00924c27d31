// Each model's section: its problems, its plots and its workers.

// A larger pool is drawn as tiles, and only its troubled workers as cards.
const MOST_CARDS = 8;
const MOST_TROUBLED_CARDS = 4;
const MOST_PROBLEMS = 8;
const FEWEST_SAMPLES = 30;
const openedWorkers = new Set();

// `lines` has each series by its color. Those in red are bars.
function plot(label, figure, aside, lines, top = 0) {
  const most = Math.max(top, ...Object.values(lines).flat());
  const length = Math.max(FEWEST_SAMPLES, Object.values(lines)[0].length);
  const path = ([color, series]) => {
    // A line breaks where there is no value, so a lone point shows as a dot.
    const steps = series.map((value, index) => {
      const point = `${length - series.length + index},${(1 - value / (most || 1)).toFixed(3)}`;
      if (color === "down") return value ? `M${point}V1` : "";
      return value === null ? "" : (series[index - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
    });
    return h("path", {d: steps.join(""), style: `stroke: var(--${color})`});
  };
  return h("figure", {}, h("small", {}, label), h("b", {}, figure), h("small", {}, aside || "\u00a0"),
    h("svg", {viewBox: `0 0 ${length - 1} 1`, preserveAspectRatio: "none", "aria-hidden": true}, Object.entries(lines).map(path)));
}

function plots({name, last_minute: minute}, trends) {
  if (!minute || !Object.hasOwn(trends.models, name)) return null;
  const t = trends.models[name];
  const latency = (label, kind, color, prefix = "") => {
    const [p50, p99, max] = ["p50", "p99", "max"].map(share => minute[`${kind}_${share}_ms`]);
    return plot(label, p50 === null ? "–" : prefix + duration(p50), p50 !== null && `p99 ${duration(p99)}, max ${duration(max)}`,
      {faint: t[`${kind}_p99_ms`], [color]: t[`${kind}_p50_ms`]});
  };
  const load = role => {
    const series = t[`${role}_requests`];
    return plot(`At ${role} now`, series.at(-1), `peak ${Math.max(...series)}`, {[role]: series});
  };
  const unserved = ["refused", "failed"].filter(fate => minute[fate]).map(fate => `${minute[fate]} ${fate}`).join(", ");
  const spanS = Math.max(FEWEST_SAMPLES, t.requests_per_s.length) * trends.interval_s;
  return h("div", {"data-key": "plots"},
    h("div", {class: "plots"},
      plot("Requests", minute.requests, unserved && h("span", {class: "failed"}, unserved), {faint: t.requests_per_s, down: t.unserved_per_s}),
      latency("First token, p50", "first_token", "first_token"),
      latency("Token gap, p50", "token_gap", "pull", "≤ "),
      plot("Met both goals", minute.judged ? `${Math.floor(100 * minute.met_both / minute.judged)}%` : "–",
        minute.judged > 0 && `of ${minute.judged}`, {faint: t.goals_met_percent}, 100),
      load("prefill"), load("decode")),
    h("small", {}, `Figures are of this gateway's last minute. Plots span ${spanS}\u00a0s, and a latency's grey line is its p99.`));
}

const stateOf = w => "lost_for_s" in w ? "lost" : w.answers === false ? "silent" : w.state;
const isGone = w => ["lost", "silent"].includes(stateOf(w));
const cacheUse = w => 1 - (w.total_blocks ? w.free_blocks / w.total_blocks : 1);

// What is wrong with a worker that is still there. `pool` has its model's workers.
function troubles(w, pool) {
  const damaged = (w.fallbacks.checksum_mismatch ?? 0) + (w.failed_loans.checksum_mismatch ?? 0);
  const avoiders = pool.filter(other => Object.hasOwn(other.avoided_peers, w.id) && !isGone(other));
  return isGone(w) ? [] : [
    w.quarantined_blocks && `${counted(w.quarantined_blocks, "block")} in quarantine`,
    damaged && `${counted(damaged, "pull")} failed the checksum`,
    w.is_starved && "all its requests wait for blocks",
    w.adapter_error && `behind on an adapter: ${w.adapter_error}`,
    ...Object.entries(w.avoided_peers).slice(0, 2).map(([peer, reason]) => `pulls from ${peer} fail: ${reason}`),
    avoiders.length && `its handoffs to ${counted(avoiders.length, "worker")} keep failing`,
    w.stranded_requests && `finishing ${counted(w.stranded_requests, "request")} that no other worker could go on with`,
    w.saturated && "saturated: its queue is longer than its first-token goal",
  ].filter(Boolean);
}

// Cards go to the worst first. 0: all is well.
function severity(w) {
  if (w.troubles.length) return w.troubles.length > w.saturated ? 4 : 2;
  return isGone(w) ? 3 : Number(w.state !== "ready");
}

function cardDetails(w, role) {
  if (stateOf(w) === "lost") return [h("small", {}, `It went ${w.lost_for_s} s ago, without draining.`)];
  if (w.state === "starting") return [h("small", {}, `It is loading the model on ${w.hostname}.`)];
  const pulled = w.last_pull ? `, last from ${w.last_pull.prefill_worker} over ${w.last_pull.transport}` : "";
  const work = role === "prefill"
    ? `${w.queued_tokens} tokens queued, ${w.pinned_blocks} blocks pinned`
    : `${w.running_requests} running, ${counted(w.pulls, "pull")}${pulled}`;
  const borrowed = w.borrowed_blocks ? `, ${counted(w.borrowed_blocks, "block")} borrowed` : "";
  return [
    h("div", {class: "track", title: `${Math.round(100 * cacheUse(w))}% of its cache is in use`}, bar(role, 0, cacheUse(w))),
    h("small", {}, work + borrowed), ...w.troubles.map(text => h("small", {class: "trouble"}, text))];
}

function card(w, role) {
  return h("div", {class: `card ${stateOf(w)}${w.troubles.length ? " troubled" : ""}`, "data-key": w.key},
    w.model_version && h("code", {class: "version", title: "The model's version"}, w.model_version),
    h("b", {}, w.id), ` ${stateOf(w)}`, cardDetails(w, role));
}

function tile(w, role, mostRequests) {
  const busy = `color-mix(in srgb, var(--${role}) ${15 + Math.round(65 * w.running_requests / mostRequests)}%, transparent)`;
  const [kind, mark] = isGone(w) ? ["gone", "×"] : w.troubles.length ? ["troubled", "!"] : [w.state, w.state === "ready" ? "" : "…"];
  const title = `${w.id}: ${[stateOf(w), counted(w.running_requests, "request"), ...w.troubles].join(", ")}`;
  return h("button", {class: kind, "data-key": w.key, title, "aria-label": title, "aria-pressed": openedWorkers.has(w.key), style: `--busy: ${busy}`}, mark);
}

function pool(role, model, workers) {
  const members = workers.filter(w => [role, "both"].includes(w.role));
  const isLarge = members.length > MOST_CARDS;
  const mostRequests = Math.max(1, ...members.map(w => w.running_requests));
  const marked = members.filter(severity).sort((a, b) => severity(b) - severity(a));
  const chosen = members.filter(w => openedWorkers.has(w.key));
  const shown = isLarge ? [...new Set([...chosen, ...marked.slice(0, MOST_TROUBLED_CARDS)])] : members;
  const numLeftOut = marked.filter(w => !shown.includes(w)).length;
  const hint = isLarge ? ". A stronger color is busier; tap for details" : "";
  return h("div", {}, h("h3", {}, `${counted(model[`${role}_workers`], `${role} worker`)} ready${hint}`),
    isLarge && h("div", {class: "tiles", "data-key": "tiles"}, members.map(w => tile(w, role, mostRequests))),
    h("div", {class: "cards", "data-key": "cards"}, shown.map(w => card(w, role))),
    numLeftOut > 0 && h("small", {}, `${numLeftOut} more are marked above.`));
}

function modelSection(model, fleet, trends) {
  // A worker that restarts is listed as lost or ready, and as starting too.
  const listed = [...fleet.workers, ...fleet.starting_workers, ...fleet.lost_workers.filter(w => !w.replaced)]
    .filter(w => w.models[0] === model.name).sort((a, b) => a.id.localeCompare(b.id, "en", {numeric: true}));
  const avoiding = listed.filter(w => Object.keys(w.avoided_peers).length);
  const workers = listed.map(w => ({...w, key: `${w.id} ${w.incarnation}`, troubles: troubles(w, avoiding)}));
  const item = text => h("li", {}, withCode(text));
  const numMore = model.problems.length - MOST_PROBLEMS;
  return h("section", {class: `model ${model.health}`, "data-key": model.name},
    h("h2", {}, model.name, h("span", {class: "pill"}, model.health)),
    h("ul", {class: "problems"}, model.problems.slice(0, MOST_PROBLEMS).map(item), numMore > 0 && item(`\`kvrelay status\` lists ${numMore} more.`)),
    h("ul", {class: "notes"}, model.notes.map(item)),
    plots(model, trends),
    h("div", {class: "pools", "data-key": "pools"}, pool("prefill", model, workers), pool("decode", model, workers)));
}
