// Line charts, bar charts and meters. Charts are drawn in a square that CSS stretches to fit.

import { h } from "./dom.js";
import { percent } from "./format.js";

const SIZE = 100;

/** Returns the round number at the top of an axis that must reach `value`. */
function axisTop(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * power).find((top) => top >= value) || 1;
}

function frame(label, top, format, ends, shapes) {
  const viewBox = `0 0 ${SIZE} ${SIZE}`;
  const grid = h("svg:path.grid", {
    d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join(""),
  });
  const attributes = { viewBox, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return h(
    "div.chart",
    {},
    h(
      "div.y-axis",
      {},
      [top, top / 2, 0].map((value) => h("span", {}, format(value))),
    ),
    h("svg:svg", attributes, grid, shapes),
    h(
      "div.x-axis",
      {},
      ends.map((text) => h("span", {}, text)),
    ),
  );
}

/** Draws lines of [x, value] points, with x from 0 to 1. A value of NaN leaves a gap. */
export function lineChart({ label, lines, format, ends, top }) {
  const values = lines.flat().map(([, value]) => value);
  top ??= axisTop(Math.max(0, ...values.filter(Number.isFinite)));
  const shapes = lines.map((points, index) => {
    const steps = points.map(([x, value], at) => {
      if (!Number.isFinite(value)) return "";
      const place = `${SIZE * x} ${SIZE * (1 - value / top)}`;
      // The empty stroke after a move draws a point that has no neighbours as a dot.
      return Number.isFinite(points[at - 1]?.[1]) ? `L${place}` : `M${place}h0`;
    });
    return h(`svg:path.line.series-${index}`, { d: steps.join("") });
  });
  return frame(label, top, format, ends, shapes.reverse());
}

/** Draws bars, each of which has a `name` and `values` to stack. */
export function barChart({ label, bars, format, describe }) {
  const top = axisTop(Math.max(...bars.map((bar) => bar.values.reduce((a, b) => a + b))));
  const step = SIZE / bars.length;
  const shapes = bars.map((bar, at) => {
    let y = SIZE;
    const parts = bar.values.map((value, index) => {
      const height = (SIZE * value) / top;
      y -= height;
      return h(`svg:rect.series-${index}`, { x: step * (at + 0.15), width: step * 0.7, y, height });
    });
    return h("svg:g", {}, h("svg:title", {}, describe(bar)), parts);
  });
  return frame(label, top, format, [bars[0].name, bars.at(-1).name], shapes);
}

export function legend(names) {
  return h(
    "div.legend",
    {},
    names.map((name, index) => h(`span.series-${index}`, {}, name)),
  );
}

export function meter(share, text = percent(share)) {
  const bar = h("progress", { value: Number.isFinite(share) ? share : 0, "aria-hidden": "true" });
  return h("span.meter", {}, bar, text);
}
