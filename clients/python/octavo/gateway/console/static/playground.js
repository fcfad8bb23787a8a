// The page that sends one prompt to two models, and streams their answers side by side.

import { digestCode } from "./adapter-cells.js";
import { call, stream } from "./api.js";
import { badge, button, field, fill, h, heading, problem, select } from "./dom.js";
import { count, digest, duration, plural } from "./format.js";

const MAX_SUGGESTIONS = 50;
const ROUTES = { "v1/chat/completions": "Chat", "v1/completions": "Plain text" };

// These outlast a visit to another page.
const draft = {
  prompt: "",
  system: "",
  route: "v1/chat/completions",
  maxTokens: 256,
  temperature: 0,
};

export function playgroundLink(...models) {
  return ["#/playground", ...models.map(encodeURIComponent)].join("/");
}

export function showPlayground(page, { session, signal, parts }) {
  // Without the list there are only no suggestions, and a run reports its own error.
  const adapters = call("v1/adapters", { signal }).then(
    (it) => it.data,
    () => [],
  );
  const sides = ["Left", "Right"].map(
    (label, index) => new Side(label, parts[index] ?? "", adapters),
  );
  let running = null;

  const bound = (control, key) => {
    control.value = draft[key];
    control.addEventListener("input", () => (draft[key] = control.value));
    return control;
  };
  const number = (key, limits) =>
    bound(h("input", { type: "number", required: true, ...limits }), key);
  const prompt = bound(h("textarea", { rows: 3, required: true }), "prompt");
  const system = bound(h("input", {}), "system");
  const matchRoute = () => (system.disabled = !draft.route.includes("chat"));
  const route = bound(select(ROUTES, draft.route, { onchange: matchRoute }), "route");
  const run = h("button.primary", { "aria-keyshortcuts": "Control+Enter" }, "Run");
  const stop = button("Stop", () => running.abort());
  stop.disabled = true;
  matchRoute();

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    history.replaceState(null, "", playgroundLink(...sides.map((it) => it.model)));
    [run.disabled, stop.disabled] = [true, false];
    const [body, stopped] = [requestBody(), AbortSignal.any([signal, running.signal])];
    await Promise.all(sides.map((it) => it.answer(draft.route, body, session, stopped)));
    [run.disabled, stop.disabled] = [false, true];
    running = null;
  }
  function onkeydown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey))
      event.currentTarget.requestSubmit();
  }

  const options = h(
    "div.options",
    {},
    field("System prompt", system),
    field("Format", route),
    field("Max tokens", number("maxTokens", { min: 1 })),
    field("Temperature", number("temperature", { min: 0, max: 2, step: "any" })),
    h("div.actions", {}, stop, run),
  );
  const request = h("section.card.padded.stack", {}, field("Prompt", prompt), options);
  fill(
    page,
    heading("Playground", "Both sides get the same prompt and seed. Ctrl+Enter runs them."),
    h(
      "form.stack",
      { onsubmit, onkeydown },
      request,
      h(
        "div.grid",
        {},
        sides.map((it) => it.element),
      ),
    ),
  );
}

function requestBody() {
  const { prompt, system } = draft;
  const messages = [{ role: "user", content: prompt }];
  if (system) messages.unshift({ role: "system", content: system });
  return {
    ...(draft.route.includes("chat") ? { messages } : { prompt }),
    max_tokens: Number(draft.maxTokens),
    temperature: Number(draft.temperature),
    seed: Math.floor(Math.random() * 2 ** 31),
    stream: true,
    stream_options: { include_usage: true },
  };
}

class Side {
  #input;
  #adapters;
  #output = h("div.output", {}, h("span.muted", {}, "The answer will appear here."));
  #facts = h("div.facts", { role: "status" });

  /** `adapters` is a promise of the list. */
  constructor(label, model, adapters) {
    const suggestions = h("datalist", { id: `models-${label}` });
    const suggest = async () => {
      const names = matchingModels(await adapters, this.model).slice(0, MAX_SUGGESTIONS);
      fill(
        suggestions,
        names.map((value) => h("option", { value })),
      );
    };
    this.#adapters = adapters;
    this.#input = h("input", {
      value: model,
      list: suggestions.id,
      placeholder: "The base model. Type an adapter's name, or NAME@DIGEST",
      autocapitalize: "off",
      autocomplete: "off",
      spellcheck: "false",
      oninput: suggest,
    });
    const parts = [field(`${label} model`, this.#input), suggestions, this.#output, this.#facts];
    this.element = h("section.card.padded.stack", { "aria-label": `${label} answer` }, parts);
    suggest();
  }

  get model() {
    return this.#input.value.trim();
  }

  async answer(route, body, session, signal) {
    const [thought, text] = [h("div.thought", {}), h("div", { dir: "auto" })];
    fill(this.#output, thought, text);
    fill(this.#facts, "Waiting…");
    const model = this.model;
    const tenant = session.isAdmin && tenantFor(await this.#adapters, model, session.tenant);
    const result = { tenant, start: performance.now() };
    try {
      for await (const chunk of stream(route, { body: { ...body, model }, tenant, signal })) {
        const choice = chunk.choices[0] ?? {};
        const [reasoning, content] = [
          choice.delta?.reasoning,
          choice.delta?.content ?? choice.text,
        ];
        if (reasoning) thought.append(reasoning);
        if (content) text.append(content);
        if ((reasoning || content) && !result.first) {
          result.first = performance.now();
          fill(this.#facts, "Streaming…");
        }
        result.version = chunk.system_fingerprint;
        result.usage ??= chunk.usage;
        result.finishReason ??= choice.finish_reason;
      }
      fill(this.#facts, facts(result));
    } catch (error) {
      fill(this.#facts, signal.aborted ? "Stopped." : problem(error.message));
    }
  }
}

/** Suggests names, or once a name and an @ have been typed, that adapter's versions. */
function matchingModels(adapters, typed) {
  const named = adapters.find((it) => typed.startsWith(`${it.name}@`));
  if (named) return named.versions.map((it) => `${named.name}@${digest(it.digest)}`);
  return adapters
    .map((it) => it.name)
    .filter((it) => it.toLowerCase().includes(typed.toLowerCase()));
}

/** An administrator lists every adapter, but must act for an owner to run one that has owners. */
function tenantFor(adapters, model, ownTenant) {
  const named = (name) => adapters.find((it) => it.name === name);
  const tenants = (named(model) ?? named(model.replace(/@[0-9a-f]+$/i, "")))?.tenants ?? [];
  return !tenants.includes(ownTenant) && tenants[0];
}

function facts({ tenant, start, first, version, usage, finishReason }) {
  const rate = (usage.completion_tokens - 1) / ((performance.now() - first) / 1000);
  const cached = usage.prompt_tokens_details.cached_tokens;
  return [
    ["Version ", digestCode(version)],
    `First token ${duration((first - start) / 1000)}`,
    `${plural(usage.completion_tokens, "token")}${rate > 0 ? ` at ${count(rate)}/s` : ""}`,
    `${count(cached)} of ${plural(usage.prompt_tokens, "prompt token")} cached`,
    finishReason === "length" && badge("Reached max tokens", "warning"),
    tenant && ["Counted for ", badge(tenant)],
  ]
    .filter(Boolean)
    .map((it) => h("span", {}, it));
}
