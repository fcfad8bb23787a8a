// The dialog that uploads a folder as a new adapter, or as a new version of one.

import { postForm } from "./api.js";
import { button, field, fill, h, openDialog, select, toast } from "./dom.js";
import { bytes, digest, plural, sum } from "./format.js";

/** `existing` is the adapter to add a version to, or null. `onAdded` gets the result. */
export function openUpload(session, existing, onAdded) {
  let files = [];
  const summary = h("small", { role: "status" }, "A PEFT or TensorRT-LLM folder.");
  const name = h("input", {
    required: true,
    value: existing?.name,
    autocapitalize: "off",
    spellcheck: "false",
  });
  const canary = h("input", { type: "number", min: 0, max: 100, step: "any" });
  const audience = session.isAdmin && audienceFields(existing);
  const progress = h("progress.wide", { hidden: true, "aria-label": "Upload" });

  function onchange({ target }) {
    const chosen = [...target.files];
    files = chosen.filter(mayBeWanted);
    const left = chosen.length - files.length;
    const sent = `${plural(files.length, "file")}, ${bytes(sum(files, (it) => it.size))}.`;
    fill(summary, sent, left > 0 && ` Left out: ${plural(left, "file")} that only training needs.`);
    name.value ||= chosen[0]?.webkitRelativePath.split("/")[0] ?? "";
  }
  // Some phones can pick files but not a folder.
  const pickers = [
    ["Choose a folder", "webkitdirectory"],
    ["Choose files", "multiple"],
  ].map(([label, kind]) => {
    const input = h("input", { type: "file", hidden: true, [kind]: true, onchange });
    return [button(label, () => input.click()), input];
  });

  async function submit(signal) {
    if (!files.length) throw new Error("Choose the folder that holds the adapter's weights.");
    const form = new FormData();
    form.append("name", name.value);
    if (canary.value) form.append("canary_percent", canary.value);
    if (audience) audience.addTo(form);
    for (const file of files) form.append("files", file, file.webkitRelativePath || file.name);
    progress.hidden = false;
    try {
      const added = await postForm(
        "v1/adapters",
        form,
        (share) => (progress.value = share),
        signal,
      );
      toast(`Added ${added.name}@${digest(canary.value ? added.canary_digest : added.digest)}.`);
      onAdded(added);
    } finally {
      progress.hidden = true;
    }
  }

  const { max_adapters, max_adapter_bytes } = session.limits;
  const quota = `${plural(max_adapters, "adapter")}, of ${bytes(max_adapter_bytes)}`;
  const terms = `Only your tenant can use it. You may have ${quota} in all.`;
  const body = [
    h("div.picker", {}, h("div.actions", {}, pickers), summary),
    existing
      ? field("Canary percentage", canary, "Leave this empty to send the new version all requests.")
      : field("Name", name, "If the name exists, this becomes its current version."),
    audience ? !existing?.managing_tenant && audience.fields : h("small", {}, terms),
    progress,
  ];
  const title = existing ? `Upload a version of ${existing.name}` : "Upload an adapter";
  openDialog({ title, body, action: "Upload", submit });
}

/** The gateway decides which files count. This only saves sending gigabytes of checkpoints. */
function mayBeWanted({ name, webkitRelativePath }) {
  const isInSubfolder = webkitRelativePath.split("/").length > 2;
  return isInSubfolder ? name.endsWith(".jinja") : !/\.pth?$/.test(name);
}

function audienceFields(existing) {
  const tenants = h("input", { required: true, disabled: true, autocapitalize: "off" });
  const tenantsField = field("Tenants", tenants, "Separate them with commas.");
  tenantsField.hidden = true;
  const options = {
    unchanged: existing
      ? "Its present owners"
      : "Everyone, unless the name or its owners.toml has owners",
    tenants: "Only some tenants",
    public: "Everyone",
  };
  const choice = select(options, "unchanged", {
    onchange: () => (tenantsField.hidden = tenants.disabled = choice.value !== "tenants"),
  });
  function addTo(form) {
    if (choice.value === "public") form.append("public", "true");
    if (choice.value !== "tenants") return;
    const names = tenants.value.split(",").filter((it) => it.trim());
    // With no tenant in the form, a new adapter would be public.
    if (!names.length) throw new Error("Name at least one tenant.");
    for (const it of names) form.append("tenant", it);
  }
  return { fields: [field("Who may use it", choice), tenantsField], addTo };
}
