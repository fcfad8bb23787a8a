// Describes adapters and versions in the same way on every page.

import { badge, h } from "./dom.js";
import { digest, plural, sum } from "./format.js";

const CACHES = [
  { flag: "is_on_device", label: "Device", tone: "good" },
  { flag: "is_on_host", label: "Host", tone: "info" },
];

export const adapterLink = (name) => `#/adapters/${encodeURIComponent(name)}`;
export const digestCode = (text) => h("code", { title: text }, digest(text));
export const numRequests = (adapter) => sum(adapter.versions, (it) => it.num_requests);
export const lastUse = (adapter) =>
  Math.max(0, ...adapter.versions.map((it) => it.last_request_time));

/** Lists the owners, up to `limit` of them. */
export function owners(adapter, limit = Infinity) {
  const { tenants } = adapter;
  // A name whose record is damaged has no digest, and its owners are not known.
  if (!tenants.length) return h("span.muted", {}, adapter.digest ? "Public" : "Unknown");
  const more = tenants.length > limit && h("span.muted", {}, `+${tenants.length - limit}`);
  return h(
    "span.badges",
    {},
    tenants.slice(0, limit).map((it) => badge(it)),
    more,
  );
}

/** Names the fastest cache that holds the weights, given their residency on each worker. */
export function residency(workers) {
  for (const { flag, label, tone } of CACHES) {
    const holders = workers.filter((it) => it[flag]);
    if (holders.length > 1) return badge(`${label}, ${plural(holders.length, "worker")}`, tone);
    if (holders.length) return badge(label, tone);
  }
  return h("span.muted", {}, "Disk");
}
