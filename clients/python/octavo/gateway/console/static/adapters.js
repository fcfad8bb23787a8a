// The page that lists and searches the adapters.

import {
  adapterLink,
  digestCode,
  lastUse,
  numRequests,
  owners,
  residency,
} from "./adapter-cells.js";
import { call } from "./api.js";
import { badge, button, emptyState, fill, h, heading, load, note, select } from "./dom.js";
import { UNKNOWN, ago, bytes, count } from "./format.js";
import { PagedTable } from "./table.js";
import { openUpload } from "./upload.js";

const FILTERS = {
  "All adapters": () => true,
  "With a canary": (it) => it.canary_digest,
  "In a cache": (it) => it.residency.some((on) => on.is_on_device || on.is_on_host),
  "With a problem": (it) => it.problem,
};

// These outlast a visit to another page.
const view = { search: "", filter: "All adapters", order: { title: "Name" } };

export function showAdapters(page, { session, signal }) {
  const table = new PagedTable(columns(session), view.order);
  const results = h("section.card", {});
  let adapters = null;

  function matches() {
    if (!adapters.length) return nothingYet(session);
    const words = view.search.toLowerCase().split(/\s+/);
    const found = adapters.filter(
      (it) => FILTERS[view.filter](it) && words.every((word) => isMatch(it, word)),
    );
    return found.length ? table.show(found) : emptyState("No adapter matches");
  }
  function refresh() {
    load(results, async () => {
      adapters = (await call("v1/adapters", { signal })).data;
      return matches();
    });
  }
  function narrow() {
    Object.assign(view, { search: search.value, filter: filter.value });
    if (adapters) fill(results, matches());
  }

  const search = h("input", {
    type: "search",
    value: view.search,
    placeholder: "Search by name, owner or digest",
    "aria-label": "Search adapters",
    "aria-keyshortcuts": "/",
    oninput: narrow,
    onkeydown(event) {
      if (event.key === "Enter") results.querySelector("tbody a")?.click();
    },
  });
  const filterNames = Object.fromEntries(Object.keys(FILTERS).map((it) => [it, it]));
  const filter = select(filterNames, view.filter, { "aria-label": "Filter", onchange: narrow });
  const upload = () =>
    openUpload(session, null, (added) => (location.hash = adapterLink(added.name)));
  fill(
    page,
    heading(
      "Adapters",
      "Residency and requests are those of this gateway's scheduler, since it started.",
      button("Refresh", refresh),
      session.mayUpload && button("Upload adapter", upload, "primary"),
    ),
    session.whyReadOnly && note(session.whyReadOnly),
    h("div.toolbar", {}, search, filter),
    results,
  );
  refresh();
}

/** A short word would be the start of some digest by chance, so digests need six characters. */
function isMatch({ name, tenants, versions }, word) {
  return (
    [name, ...tenants].some((text) => text.toLowerCase().includes(word)) ||
    (word.length >= 6 && versions.some((it) => it.digest.startsWith(word)))
  );
}

function columns(session) {
  const ifManaged = (cell) => (it) => (session.manages(it) ? cell(it) : UNKNOWN);
  const extraNumber = { isNumber: true, isExtra: true };
  return [
    { title: "Name", cell: nameCell, sortBy: (it) => it.name },
    { title: "Owners", cell: (it) => owners(it, 2), sortBy: (it) => it.tenants.join() },
    { title: "Serving", cell: servingCell },
    { title: "Residency", cell: (it) => residency(it.residency), isExtra: true },
    {
      title: "Versions",
      cell: (it) => count(it.versions.length),
      sortBy: (it) => it.versions.length,
      ...extraNumber,
    },
    {
      title: "Size",
      cell: (it) => bytes(it.num_bytes),
      sortBy: (it) => it.num_bytes,
      ...extraNumber,
    },
    {
      title: "Requests",
      cell: ifManaged((it) => count(numRequests(it))),
      sortBy: numRequests,
      ...extraNumber,
    },
    { title: "Last used", cell: (it) => ago(lastUse(it)), sortBy: lastUse, ...extraNumber },
  ];
}

function nameCell({ name }) {
  return h("a.name", { href: adapterLink(name) }, name);
}

function servingCell({ digest, canary_digest, canary_percent, problem }) {
  if (problem) return badge("Cannot be served", "bad");
  const canary = canary_digest && badge(`${canary_percent}% canary`, "warning");
  return h("span.badges", {}, digestCode(digest), canary);
}

function nothingYet({ mayUpload }) {
  const advice = mayUpload
    ? ["Upload a PEFT folder here, or run ", h("code", {}, "octavo adapter add NAME FOLDER"), "."]
    : "Those that you may use will be listed here.";
  return emptyState("No adapters yet", h("p", {}, advice));
}
