// The frame around the pages. A page is a function that returns { element, update?, leave? }.

import { adminKey } from "./api.js";
import { chatPage } from "./chat.js";
import { h, patch } from "./dom.js";
import { eventsPage } from "./events.js";
import { clock } from "./format.js";
import { keysPage } from "./keys.js";
import { logsPage } from "./logs.js";
import { overviewPage } from "./overview.js";
import { pool, refresh, watch } from "./pool.js";
import { signInPage } from "./sign-in.js";
import { offerThemes } from "./theme.js";
import { usagePage } from "./usage.js";

const PAGES = new Map(
  Object.entries({
    overview: overviewPage,
    events: eventsPage,
    logs: logsPage,
    usage: usagePage,
    keys: keysPage,
    chat: chatPage,
  }),
);

const byId = (id) => document.getElementById(id);
let shown = { id: null };

/** "#logs/org%2Fmodel" is the page "logs", about that model. */
function address() {
  const [name, ...rest] = location.hash.slice(1).split("/");
  try {
    return PAGES.has(name) ? [name, decodeURIComponent(rest.join("/")) || undefined] : ["overview"];
  } catch {
    return [name];
  }
}

function open(id, makePage) {
  if (shown.id === id) return;
  shown.leave?.();
  document.querySelectorAll("dialog").forEach((each) => each.close());
  shown = { id, ...makePage() };
  byId("page").replaceChildren(shown.element);
  shown.element.querySelector("[autofocus]")?.focus();
}

function draw() {
  const [name, subject] = address();
  const locked = pool.error?.status === 401;
  if (locked) open("sign-in", signInPage);
  else if (pool.now) open(visit, () => PAGES.get(name)(subject));
  shown.update?.();

  const tab = (each) =>
    h("a", { href: `#${each}`, "aria-current": each === name && "page" }, each[0].toUpperCase() + each.slice(1));
  patch(byId("tabs"), !locked && [...PAGES.keys()].map(tab));
  patch(
    byId("connection"),
    !locked && h("span.chip", { class: pool.error ? "bad" : "awake" }, pool.error ? "Not live" : "Live"),
  );
  patch(byId("trouble"), pool.error?.message, pool.now && ` This is the pool as of ${clock(pool.now)}.`);
  byId("trouble").hidden = locked || !pool.error;
  byId("sign-out").hidden = locked || !adminKey.get();
}

function onKey(event) {
  const busy = event.target.closest("input, textarea, select") || document.querySelector("dialog");
  if (busy || event.ctrlKey || event.metaKey || event.altKey) return;
  const page = /^[1-9]$/.test(event.key) && [...PAGES.keys()][event.key - 1];
  if (page) location.hash = page;
  if (event.key === "/") {
    event.preventDefault();
    document.querySelector("main [type=search], main textarea")?.focus();
  }
}

let visit = 0;
addEventListener("hashchange", () => {
  visit++;
  draw();
});
addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
byId("sign-out").onclick = () => {
  adminKey.forget();
  location.reload();
};
offerThemes(byId("theme"));
watch(draw);
refresh();
