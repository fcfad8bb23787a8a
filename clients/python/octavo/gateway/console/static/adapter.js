// The page of one adapter: its versions, and the changes that a manager can make.

import { digestCode, lastUse, numRequests, owners, residency } from "./adapter-cells.js";
import { adapterPath, call } from "./api.js";
import { meter } from "./chart.js";
import {
  badge,
  button,
  field,
  figures,
  fill,
  h,
  heading,
  load,
  note,
  openDialog,
  problem,
  toast,
} from "./dom.js";
import { UNKNOWN, ago, bytes, count, digest } from "./format.js";
import { playgroundLink } from "./playground.js";
import { plainTable } from "./table.js";
import { openUpload } from "./upload.js";

export function showAdapter(page, { session, signal, parts: [name] }) {
  const content = h("div.stack", {});
  function show(adapter) {
    fill(content, sections(adapter, session, new Changes(adapter, session, show)));
    page.focus();
  }
  fill(page, h("a.back", { href: "#/adapters" }, "← Adapters"), content);
  load(content, async () => {
    const adapter = await call(adapterPath(name), { signal });
    return sections(adapter, session, new Changes(adapter, session, show));
  });
}

function sections(adapter, session, changes) {
  const isManaged = session.manages(adapter);
  const { name, canary_digest: canary } = adapter;
  const compared = canary ? [adapter.digest, canary].map((it) => `${name}@${digest(it)}`) : [name];
  const actions = isManaged && [
    button("Remove", () => changes.remove()),
    (canary || adapter.versions.length > 1) && button("Roll back", () => changes.rollBack()),
    canary && button("Promote canary", () => changes.promote()),
    button("Upload version", () => changes.upload(), "primary"),
  ];
  return [
    heading(
      name,
      owners(adapter),
      h("a.button", { href: playgroundLink(...compared) }, "Try it"),
      actions,
    ),
    adapter.problem && problem(adapter.problem),
    !isManaged &&
      note(session.whyReadOnly || "Only an administrator can change this shared adapter."),
    figures(
      ["Current version", digestCode(adapter.digest)],
      ["Rank", count(adapter.max_rank)],
      ["Size", bytes(adapter.num_bytes)],
      ["Requests", isManaged ? count(numRequests(adapter)) : UNKNOWN],
      ["Last used", ago(lastUse(adapter))],
    ),
    h("section.card", {}, h("h2", {}, "Versions"), versionTable(adapter, isManaged && changes)),
  ];
}

function versionTable(adapter, changes) {
  function versionCell(it) {
    const isCurrent = it.digest === adapter.digest;
    const isCanary = it.digest === adapter.canary_digest;
    const role = isCurrent ? badge("Current", "good") : isCanary && badge("Canary", "warning");
    return h("span.badges", {}, digestCode(it.digest), role);
  }
  function actionsCell(it) {
    if (it.digest === adapter.digest) return null;
    const split = button("Split", () => changes.split(it));
    return h(
      "div.actions",
      {},
      split,
      button("Make current", () => changes.makeCurrent(it)),
    );
  }
  const columns = [
    { title: "Version", cell: versionCell },
    {
      title: "Traffic",
      cell: (it) => meter(it.percent / 100, `${Number(it.percent.toFixed(3))}%`),
    },
    {
      title: "Added",
      cell: (it) => [ago(it.added_time), h("small", {}, it.added_by)],
      isExtra: true,
    },
    { title: "Added for", cell: (it) => owners(it, 2), isExtra: true },
    { title: "Residency", cell: (it) => residency(it.residency), isExtra: true },
    changes && {
      title: "Requests",
      cell: (it) => count(it.num_requests),
      isNumber: true,
      isExtra: true,
    },
    changes && { title: h("span.unseen", {}, "Actions"), cell: actionsCell },
  ];
  return plainTable(columns.filter(Boolean), adapter.versions);
}

/** Asks before each change, and gives `onChanged` the adapter as the change left it. */
class Changes {
  constructor(adapter, session, onChanged) {
    Object.assign(this, { adapter, session, onChanged });
  }

  upload() {
    openUpload(this.session, this.adapter, this.onChanged);
  }

  rollBack() {
    const effect = this.adapter.canary_digest
      ? `This ends the split, and sends all new requests to ${digest(this.adapter.digest)}.`
      : "New requests go to the version that the current one replaced.";
    this.#ask("Roll back", h("p", {}, effect), "rollback");
  }

  promote() {
    const effect = `The canary, ${digest(this.adapter.canary_digest)}, gets all new requests.`;
    this.#ask("Promote", h("p", {}, effect), "promote");
  }

  makeCurrent(version) {
    const effect = `${digest(version.digest)} gets all new requests, and any split ends.`;
    this.#ask("Make current", h("p", {}, effect), "rollback", () => ({ to: version.digest }));
  }

  split(version) {
    const value = version.digest === this.adapter.canary_digest ? version.percent : 10;
    const share = h("input", {
      type: "number",
      min: 0,
      max: 100,
      step: "any",
      required: true,
      value,
    });
    const label = `Percentage of conversations for ${digest(version.digest)}`;
    const body = field(label, share, "A conversation stays on one side of the split.");
    this.#ask("Split", body, "split", () => ({ to: version.digest, percent: share.valueAsNumber }));
  }

  remove() {
    const { name } = this.adapter;
    openDialog({
      title: `Remove ${name}`,
      body: h("p", {}, "This deletes the name and all its versions, and cannot be undone."),
      action: "Remove",
      isDangerous: true,
      async submit() {
        await call(adapterPath(name), { method: "DELETE" });
        toast(`Removed ${name}.`);
        location.hash = "#/adapters";
      },
    });
  }

  #ask(action, body, route, fields = () => ({})) {
    const { name } = this.adapter;
    const submit = async () => {
      const changed = await call(`${adapterPath(name)}/${route}`, { body: fields() });
      const canary =
        changed.canary_digest &&
        `, and ${changed.canary_percent}% go to ${digest(changed.canary_digest)}`;
      toast(`${name} serves ${digest(changed.digest)}${canary}.`);
      this.onChanged(changed);
    };
    openDialog({ title: `${action}: ${name}`, body, action, submit });
  }
}
