// Tables. A column has a `title`, a `cell` function, and optionally `sortBy`, a function that gives
// each row's key. `isNumber` aligns it to the right, and `isExtra` hides it on a narrow screen.

import { button, fill, h } from "./dom.js";
import { count } from "./format.js";

const PAGE_ROWS = 50;
const collator = new Intl.Collator("en", { numeric: true });

function cell(tag, column, attributes, content) {
  const spec = tag + (column.isNumber ? ".number" : "") + (column.isExtra ? ".extra" : "");
  return h(spec, attributes, content);
}

function bodyRows(columns, rows) {
  return rows.map((row) =>
    h(
      "tr",
      {},
      columns.map((it) => cell("td", it, {}, it.cell(row))),
    ),
  );
}

function frame(headers, body) {
  return h("div.scroller", {}, h("table", {}, h("thead", {}, h("tr", {}, headers)), body));
}

export function plainTable(columns, rows) {
  const headers = columns.map((it) => cell("th", it, {}, it.title));
  return frame(headers, h("tbody", {}, bodyRows(columns, rows)));
}

/** A table that the user can sort. It draws one page at a time, so it stays quick at any size. */
export class PagedTable {
  #columns;
  #order;
  #rows = [];
  #start = 0;
  #headers;
  #body = h("tbody", {});
  #range = h("span.muted", { "aria-live": "polite" });
  #previous = button("Previous", () => this.#turnTo(this.#start - PAGE_ROWS));
  #next = button("Next", () => this.#turnTo(this.#start + PAGE_ROWS));

  /** `order` has the `title` of the column to sort by, and `isDescending`. Sorting changes it. */
  constructor(columns, order) {
    this.#columns = columns;
    this.#order = order;
    this.#headers = columns.map((it) =>
      cell("th", it, {}, it.sortBy ? button(it.title, () => this.#sortOn(it), "sort") : it.title),
    );
    const pager = h("div.pager", {}, this.#range, this.#previous, this.#next);
    this.element = h("div", {}, frame(this.#headers, this.#body), pager);
  }

  show(rows) {
    const { title, isDescending } = this.#order;
    const column = this.#columns.find((it) => it.title === title) ?? this.#columns[0];
    const compare = column.isNumber ? (a, b) => a - b : collator.compare;
    const sign = isDescending ? -1 : 1;
    this.#rows = rows.toSorted((a, b) => sign * compare(column.sortBy(a), column.sortBy(b)));
    this.#headers.forEach((header, index) => {
      const direction = isDescending ? "descending" : "ascending";
      header.setAttribute("aria-sort", this.#columns[index] === column ? direction : "none");
    });
    this.#turnTo(0);
    return this.element;
  }

  #sortOn({ title, isNumber }) {
    const isDescending = title === this.#order.title ? !this.#order.isDescending : isNumber;
    Object.assign(this.#order, { title, isDescending });
    this.show(this.#rows);
  }

  #turnTo(start) {
    const total = this.#rows.length;
    const end = Math.min(start + PAGE_ROWS, total);
    this.#start = start;
    fill(this.#body, bodyRows(this.#columns, this.#rows.slice(start, end)));
    fill(this.#range, `${count(start + 1)}–${count(end)} of ${count(total)}`);
    this.#previous.disabled = start === 0;
    this.#next.disabled = end === total;
    this.#previous.hidden = this.#next.hidden = total <= PAGE_ROWS;
  }
}
