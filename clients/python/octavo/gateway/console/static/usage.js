// The page of requests and tokens, by tenant and adapter.

import { call, send } from "./api.js";
import { barChart, legend } from "./chart.js";
import { button, emptyState, figures, fill, h, heading, load, select, toast } from "./dom.js";
import { compact, count, percent } from "./format.js";
import { PagedTable } from "./table.js";

const UNIT_MS = { hour: 3600e3, day: 86400e3 };
const PERIODS = {
  day: "Last 24 hours",
  week: "Last 7 days",
  month: "This month",
  before: "Last month",
};
const GROUPS = {
  tenant: "By tenant",
  adapter: "By adapter",
  "tenant,adapter": "By tenant and adapter",
};
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  cached_tokens: "Cached tokens",
  output_tokens: "Output tokens",
};
const NAMES = { tenant: ["Tenant", "No tenant"], adapter: ["Adapter", "Base model"] };

// These outlast a visit to another page.
const view = { period: "day", groups: null, order: { title: COUNTS.requests, isDescending: true } };

export function showUsage(page, { session, signal }) {
  view.groups ??= session.seesAllUsage ? "tenant" : "adapter";
  const content = h("div.stack", {});
  function refresh() {
    Object.assign(view, { period: period.value, groups: groups.value });
    const range = rangeOf(view.period);
    load(content, async () => {
      const ask = (groupBy) => call(usagePath(range, groupBy), { signal });
      return sections(range, ...(await Promise.all([ask(view.groups), ask(range.unit)])));
    });
  }
  const period = select(PERIODS, view.period, { "aria-label": "Period", onchange: refresh });
  const groups = select(GROUPS, view.groups, { "aria-label": "Grouping", onchange: refresh });
  groups.hidden = !session.seesAllUsage;
  const subtitle = `${session.seesAllUsage ? "All tenants" : "Your tenant"}. Times are in UTC.`;
  const actions = [button("Refresh", refresh), button("Download CSV", downloadCsv)];
  fill(page, heading("Usage", subtitle, actions), h("div.toolbar", {}, period, groups), content);
  refresh();
}

/** Returns a period's start and end in milliseconds since 1970, and the unit of its bars. */
function rangeOf(period) {
  const now = new Date();
  const monthStart = (offset) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() + offset);
  if (period === "month") return { unit: "day", start: monthStart(0), end: monthStart(1) };
  if (period === "before") return { unit: "day", start: monthStart(-1), end: monthStart(0) };
  const [unit, length] = period === "day" ? ["hour", 24] : ["day", 7];
  const end = (Math.floor(now / UNIT_MS[unit]) + 1) * UNIT_MS[unit];
  return { unit, start: end - length * UNIT_MS[unit], end };
}

function usagePath({ start, end }, groupBy) {
  const query = new URLSearchParams({ start: start / 1000, end: end / 1000, group_by: groupBy });
  return `v1/usage?${query}`;
}

function sections(range, { data, total }, overTime) {
  if (!data.length) {
    const hint = h("p", {}, "Requests are listed a few seconds after they end.");
    return h("section.card", {}, emptyState("No usage in this period", hint));
  }
  const totals = Object.entries(COUNTS).map(([key, label]) => [label, count(total[key])]);
  const groups = Object.keys(NAMES).filter((it) => it in data[0]);
  const table = new PagedTable(columns(groups), view.order);
  return [
    figures(...totals, ["Prefix cache hits", percent(total.cached_tokens / total.prompt_tokens)]),
    chartCard(range, overTime.data),
    h("section.card", {}, table.show(data)),
  ];
}

function chartCard({ unit, start, end }, rows) {
  const rowAt = new Map(rows.map((it) => [Date.parse(it.start), it]));
  const bars = [];
  for (let time = start; time < end; time += UNIT_MS[unit]) {
    const name = new Date(time)
      .toISOString()
      .slice(0, unit === "hour" ? 16 : 10)
      .replace("T", " ");
    const row = rowAt.get(time);
    bars.push({ name, values: [row?.prompt_tokens ?? 0, row?.output_tokens ?? 0] });
  }
  const label = `Tokens by ${unit}`;
  const describe = ({ name, values }) =>
    `${name}: ${count(values[0])} prompt, ${count(values[1])} output`;
  return h(
    "section.card.padded",
    {},
    h("div.reading", {}, h("h2", {}, label), legend(["Prompt", "Output"])),
    barChart({ label, bars, format: compact, describe }),
  );
}

function columns(groups) {
  const names = groups.map((key) => {
    const [title, ifEmpty] = NAMES[key];
    const cell = (it) => (it[key] ? h("bdi.name", {}, it[key]) : h("span.muted", {}, ifEmpty));
    return { title, cell, sortBy: (it) => it[key] };
  });
  const counts = Object.entries(COUNTS).map(([key, title]) => ({
    title,
    cell: (it) => count(it[key]),
    sortBy: (it) => it[key],
    isNumber: true,
    isExtra: key === "cached_tokens",
  }));
  return [...names, ...counts];
}

/** A plain link would not carry the key, so the file is fetched first and then saved. */
async function downloadCsv() {
  const range = rangeOf(view.period);
  try {
    const response = await send(`${usagePath(range, view.groups)}&format=csv`);
    const href = URL.createObjectURL(await response.blob());
    const day = new Date(range.start).toISOString().slice(0, 10);
    h("a", { href, download: `octavo-usage-from-${day}.csv` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    toast(error.message);
  }
}
