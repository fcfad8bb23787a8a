// Builds the page's elements. Strings always become text nodes, and are never parsed as markup.

/**
 * Makes an element from a tag with classes, as in "p.muted", its attributes, and its children.
 * An attribute whose value is a function is an event handler. False, null and "" are left out.
 */
export function h(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice("svg:".length))
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isShown));
  return element;
}

const isShown = (value) => ![false, null, undefined, ""].includes(value);

export function button(label, onclick, kind = "plain") {
  return h(`button.${kind}`, { type: "button", onclick }, label);
}

export function field(label, control, hint) {
  const labelled = h("label", {}, h("span", {}, label), control);
  return h("div.field", {}, labelled, hint && h("small", {}, hint));
}

/** Makes a drop-down list from an object that maps each value to its label. */
export function select(options, chosen, attributes = {}) {
  const items = Object.entries(options).map(([value, label]) =>
    h("option", { value, selected: value === chosen }, label),
  );
  return h("select", attributes, items);
}

export const badge = (text, tone = "plain") => h(`bdi.badge.${tone}`, {}, text);
export const note = (...text) => h("p.note", {}, text);
export const problem = (message) => h("p.problem", { role: "alert" }, message);

export function heading(title, subtitle, ...actions) {
  const titles = h("div", {}, h("h1", {}, title), h("p.muted", {}, subtitle));
  return h("div.heading", {}, titles, h("div.actions", {}, actions));
}

/** Makes a row of figures from pairs of a label and a value. */
export function figures(...pairs) {
  const items = pairs.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value)));
  return h("dl.card.figures", {}, items);
}

export function emptyState(title, ...details) {
  return h("div.empty", {}, h("h2", {}, title), details);
}

export const loadingState = () => h("div.empty.loading", { role: "status" }, "Loading…");

const latestLoads = new WeakMap();

/**
 * Fills `target` with what `build` resolves to, or with its error and a button to try again.
 * If loads of one target overlap, the last to start wins.
 */
export async function load(target, build) {
  const token = {};
  latestLoads.set(target, token);
  if (!target.firstChild) fill(target, loadingState());
  target.setAttribute("aria-busy", "true");
  let content;
  try {
    content = await build();
  } catch (error) {
    const retry = button("Try again", () => load(target, build));
    content = emptyState("This could not be loaded", problem(error.message), retry);
  }
  if (latestLoads.get(target) === token) fill(target, content).removeAttribute("aria-busy");
}

let toastTimer;

export function toast(message) {
  const element = fill(document.getElementById("toast"), message);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(element), 5000);
}

/**
 * Opens a form in a modal dialog. `submit` gets a signal that aborts if the dialog is closed. The
 * dialog closes when `submit` resolves, and shows the error if it rejects.
 */
export function openDialog({ title, body, action, isDangerous, submit }) {
  const closing = new AbortController();
  const failure = h("div", {});
  const confirm = h(isDangerous ? "button.danger" : "button.primary", {}, action);
  const cancel = button("Cancel", () => dialog.close());
  async function onsubmit(event) {
    event.preventDefault();
    fill(failure);
    confirm.disabled = true;
    try {
      await submit(closing.signal);
      dialog.close();
    } catch (error) {
      fill(failure, problem(error.message));
      confirm.disabled = false;
      confirm.focus();
    }
  }
  function onclose() {
    closing.abort();
    dialog.remove();
  }
  const buttons = h("div.actions", {}, cancel, confirm);
  const form = h("form", { onsubmit }, h("h2", {}, title), body, failure, buttons);
  const dialog = h("dialog", { onclose, "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
}
