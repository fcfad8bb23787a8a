// Signs the user in, and shows the page that the URL's fragment names.

import { showAdapter } from "./adapter.js";
import { showAdapters } from "./adapters.js";
import { apiKey } from "./api.js";
import { badge, button, field, fill, h, load, problem } from "./dom.js";
import { LiveFigures } from "./live.js";
import { showOverview } from "./overview.js";
import { showPlayground } from "./playground.js";
import { Session } from "./session.js";
import { showUsage } from "./usage.js";

const PAGES = [
  { id: "overview", title: "Overview", show: showOverview, needsMonitor: true },
  { id: "adapters", title: "Adapters", show: showAdapters, showOne: showAdapter },
  { id: "usage", title: "Usage", show: showUsage },
  { id: "playground", title: "Playground", show: showPlayground },
];
const REFUSED_ITEM = "octavo.refused";
const main = document.getElementById("page");

/** Reloading drops everything that the key had fetched, and ends its open calls. */
function signOut() {
  apiKey.forget();
  location.reload();
}

function signInForm() {
  const key = h("input", { type: "password", required: true, autocomplete: "off" });
  const wasRefused = sessionStorage.getItem(REFUSED_ITEM);
  sessionStorage.removeItem(REFUSED_ITEM);
  const failure = h("div", {}, wasRefused && problem("The gateway no longer accepts your key."));
  async function onsubmit(event) {
    event.preventDefault();
    try {
      if (!/^[!-~]+$/.test(key.value.trim())) throw new Error("A key is ASCII, with no spaces.");
      apiKey.set(key.value.trim());
      start(await Session.open());
    } catch (error) {
      apiKey.forget();
      fill(
        failure,
        problem(error.status === 401 ? "The gateway does not know this key." : error.message),
      );
      key.select();
    }
  }
  requestAnimationFrame(() => key.focus());
  return h(
    "form.card.padded.stack.sign-in",
    { onsubmit },
    h("h1", {}, "Sign in"),
    field("API key", key, "It stays in this tab until you close it."),
    failure,
    h("button.primary", {}, "Sign in"),
  );
}

function start(session) {
  addEventListener("unauthorized", () => {
    if (session.keyId) sessionStorage.setItem(REFUSED_ITEM, "true");
    signOut();
  });
  fill(
    document.getElementById("account"),
    session.tenant && h("bdi.name", {}, session.tenant),
    badge(session.keyId ? session.role : "No API keys"),
    session.keyId && button("Sign out", signOut),
  );
  const live = new LiveFigures();
  if (session.mayMonitor) live.run();
  const pages = PAGES.filter((it) => session.mayMonitor || !it.needsMonitor);
  let visit = new AbortController();

  function route() {
    visit.abort();
    visit = new AbortController();
    document.querySelector("dialog")?.close();
    const [id, ...parts] = fragmentParts();
    const page = pages.find((it) => it.id === id) ?? pages[0];
    const links = pages.map((it) =>
      h("a", { href: `#/${it.id}`, "aria-current": it === page && "page" }, it.title),
    );
    fill(document.getElementById("pages"), links);
    document.title = `${page.title} · Octavo`;
    const root = h("div.stack", { tabindex: -1 });
    fill(main, root);
    const show = (page.id === id && parts[0] && page.showOne) || page.show;
    show(root, { session, live, parts, signal: visit.signal });
    scrollTo(0, 0);
    root.focus({ preventScroll: true });
  }
  addEventListener("hashchange", route);
  addEventListener("keydown", focusSearch);
  route();
}

function fragmentParts() {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    // A link that was cut short can end inside an escape.
    return [];
  }
}

function focusSearch(event) {
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, textarea, dialog")) {
    event.preventDefault();
    search.select();
  }
}

const entrance = h("div", {});
fill(main, entrance);
load(entrance, async () => {
  try {
    start(await Session.open());
  } catch (error) {
    if (error.status !== 401) throw error;
    apiKey.forget();
    return signInForm();
  }
});
