// Polls /v1/status, and turns its running totals into rates and percentiles.

import { call } from "./api.js";
import { sum } from "./format.js";

const HISTORY_SECONDS = 300;
export const WINDOW_SECONDS = 10;
const POLL_MS = 2000;
const TIMEOUT_MS = 15000;
// These outcomes mean that the server failed or was full, and not that a request was wrong.
const FAILURES = [
  "internal",
  "unavailable",
  "resource_exhausted",
  "deadline_exceeded",
  "data_loss",
];

/** Fires "change" after each poll. It polls while the tab is visible, whichever page is open. */
export class LiveFigures extends EventTarget {
  /** The latest answer, each recent poll's figures, and the error if the latest poll failed. */
  status = null;
  history = [];
  error = null;
  #window = [];

  async run() {
    for (;;) {
      if (!document.hidden) await this.#poll();
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  async #poll() {
    try {
      this.#add(await call("v1/status", { signal: AbortSignal.timeout(TIMEOUT_MS) }));
      this.error = null;
    } catch (error) {
      this.error = error;
    }
    this.dispatchEvent(new Event("change"));
  }

  #add(status) {
    // Totals can be subtracted only from those of the same run of the same scheduler.
    this.#window = this.#window.filter(
      (it) => it.name === status.name && status.time - it.time <= WINDOW_SECONDS + 1,
    );
    this.#window.push(status);
    this.history = this.history.filter((it) => status.time - it.time <= HISTORY_SECONDS);
    this.history.push(figuresBetween(this.#window[0], status));
    this.status = status;
  }
}

/** A figure is NaN if nothing that it measures happened between the two answers. */
export function figuresBetween(before, after) {
  const seconds = after.time - before.time;
  const growth = (valueOf) => valueOf(after) - valueOf(before);
  const workers = after.workers.map((worker) => {
    const earlier = before.workers.find((it) => it.address === worker.address);
    // A worker's totals start again whenever a scheduler leases it.
    const isComparable =
      earlier?.is_live && worker.is_live && earlier.num_steps <= worker.num_steps;
    const rate = (name) => (isComparable ? (worker[name] - earlier[name]) / seconds : NaN);
    return { ...worker, outputRate: rate("num_new_tokens"), busyShare: rate("busy_seconds") };
  });
  const percentiles = (name) => [0.5, 0.95].map((it) => quantile(before[name], after[name], it));
  return {
    time: after.time,
    workers,
    outputRate: seconds ? sum(workers, (it) => it.outputRate || 0) : NaN,
    promptRate: growth((it) => it.prompt_tokens) / seconds,
    requestRate: growth((it) => sum(Object.values(it.requests), Number)) / seconds,
    failureRate: growth((it) => sum(FAILURES, (name) => it.requests[name] ?? 0)) / seconds,
    hitShare: growth((it) => it.cached_tokens) / growth((it) => it.prompt_tokens),
    firstToken: percentiles("first_token_seconds"),
    perToken: percentiles("per_token_seconds"),
  };
}

/** Estimates a quantile of what a cumulative histogram gained, by interpolating in its bucket. */
function quantile(before, after, share) {
  const rank = share * (after["+Inf"] - before["+Inf"]);
  if (!rank) return NaN;
  let lower = 0;
  let below = 0;
  for (const bound of Object.keys(after)
    .filter(isFinite)
    .sort((a, b) => a - b)) {
    const within = after[bound] - before[bound];
    if (within >= rank) return lower + ((bound - lower) * (rank - below)) / (within - below);
    [lower, below] = [Number(bound), within];
  }
  return lower;
}
