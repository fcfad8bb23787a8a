// The page of live throughput, latency, cache hits and workers.

import { legend, lineChart, meter } from "./chart.js";
import { badge, emptyState, figures, fill, h, heading, loadingState, problem } from "./dom.js";
import { UNKNOWN, compact, count, duration, percent, plural, sum } from "./format.js";
import { WINDOW_SECONDS } from "./live.js";
import { plainTable } from "./table.js";

const LATENCY = { series: ["Median", "95th percentile"], format: duration };
const CHARTS = [
  { title: "Output tokens a second", valuesOf: (it) => [it.outputRate], format: compact },
  { title: "Prefix cache hits", valuesOf: (it) => [it.hitShare], format: percent, top: 1 },
  { title: "Time to first token", valuesOf: (it) => it.firstToken, ...LATENCY },
  { title: "Time per output token", valuesOf: (it) => it.perToken, ...LATENCY },
];

const ifLive = (cell) => (worker) => (worker.is_live ? cell(worker) : UNKNOWN);
const WORKER_COLUMNS = [
  { title: "Worker", cell: workerName },
  { title: "State", cell: workerState },
  { title: "Running", cell: ifLive((it) => count(it.num_running)), isNumber: true },
  { title: "Waiting", cell: ifLive((it) => count(it.num_waiting)), isNumber: true },
  { title: "Tokens/s", cell: (it) => count(it.outputRate), isNumber: true, isExtra: true },
  { title: "Busy", cell: ifLive((it) => meter(Math.min(it.busyShare, 1))), isExtra: true },
  {
    title: "KV cache in use",
    cell: ifLive((it) => meter(1 - it.num_free_blocks / it.num_blocks)),
    isExtra: true,
  },
  {
    title: "Adapters on device",
    cell: ifLive((it) => count(it.adapter_cache.device.num_adapters)),
    isNumber: true,
    isExtra: true,
  },
];
const PEER_COLUMNS = [
  { title: "Scheduler", cell: (it) => it.address },
  { title: "State", cell: (it) => it.problem || badge("Ready", "good") },
  { title: "Workers", cell: (it) => count(it.num_workers), isNumber: true },
  { title: "Requests passed to it", cell: (it) => count(it.num_relayed), isNumber: true },
];

export function showOverview(page, { live, signal }) {
  const subtitle = `This gateway's scheduler, over the last ${WINDOW_SECONDS} seconds.`;
  const state = h("span", { role: "status" });
  const failure = h("div", {});
  const content = h("div.stack", {});
  fill(page, heading("Overview", subtitle, state), failure, content);

  let shownProblem;
  function draw() {
    // Screen readers announce these two, so they are replaced only when they change.
    const message = live.error?.message ?? "";
    if (message !== shownProblem) {
      fill(state, message ? badge("Reconnecting", "bad") : badge("Live", "good"));
      fill(failure, message && problem(message));
      shownProblem = message;
    }
    content.classList.toggle("stale", Boolean(message));
    fill(content, live.status ? sections(live) : !message && loadingState());
  }
  live.addEventListener("change", draw, { signal });
  draw();
}

function sections({ status, history }) {
  const latest = history.at(-1);
  const numLive = sum(status.workers, (it) => it.is_live);
  const workers = latest.workers.length
    ? plainTable(
        WORKER_COLUMNS,
        latest.workers.map((it, index) => ({ ...it, index })),
      )
    : emptyState("No workers", h("p", {}, "Start one with ", h("code", {}, "octavo worker"), "."));
  return [
    figures(
      ["Open requests", count(status.num_open_requests)],
      ["Requests a second", compact(latest.requestRate)],
      ["Failures a second", compact(latest.failureRate)],
      ["Prompt tokens a second", compact(latest.promptRate)],
      ["Live workers", `${numLive} of ${status.workers.length}`],
    ),
    h(
      "div.grid",
      {},
      CHARTS.map((chart) => chartCard(chart, history)),
    ),
    h("section.card", {}, h("h2", {}, "Workers"), workers),
    status.peers.length > 0 &&
      h(
        "section.card",
        {},
        h("h2", {}, "Other schedulers"),
        plainTable(PEER_COLUMNS, status.peers),
      ),
  ];
}

function chartCard({ title, valuesOf, series, format, top }, history) {
  const latest = history.at(-1);
  const minutes = Math.ceil((latest.time - history[0].time) / 60) || 1;
  const values = valuesOf(latest);
  const lines = values.map((_, index) =>
    history.map((it) => [1 - (latest.time - it.time) / (60 * minutes), valuesOf(it)[index]]),
  );
  const names = series?.map((name, index) => (index ? `${name} ${format(values[index])}` : name));
  const ends = [`${plural(minutes, "minute")} ago`, "now"];
  return h(
    "section.card.padded",
    { "aria-label": title },
    h("h2", {}, title),
    h("div.reading", {}, h("strong", {}, format(values[0])), names && legend(names)),
    lineChart({ label: `Chart: ${title}`, lines, format, ends, top }),
  );
}

function workerName({ address, index, device_name, role }) {
  const name = address.startsWith("unix:") ? `Worker ${index}` : address;
  const details = [device_name, role !== "both" && role].filter(Boolean).join(" · ");
  return [name, h("small", {}, details)];
}

function workerState({ is_live, is_draining, holder, problem }) {
  if (is_live) return is_draining ? badge("Draining", "warning") : badge("Live", "good");
  if (holder) return [badge("Leased elsewhere"), h("small", {}, holder)];
  return [badge("Down", "bad"), h("small", {}, problem)];
}
