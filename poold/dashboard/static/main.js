// The frame around the pages. A page is a function that returns { element, update?, leave? }.

import { accountPage } from "./access/account.js";
import { auditPage } from "./access/audit.js";
import { keysPage } from "./access/keys.js";
import { peoplePage } from "./access/people.js";
import { usagePage } from "./access/usage.js";
import { chatPage } from "./chat/page.js";
import { adminKey, request } from "./core/api.js";
import { h, patch } from "./core/dom.js";
import { dropFeeds, pollFeeds } from "./core/feed.js";
import { capitalised } from "./core/format.js";
import { whyNotLive } from "./core/liveness.js";
import { pool, refresh, watch } from "./core/pool.js";
import { may, me, signIn, startOver } from "./core/roles.js";
import { offerThemes } from "./core/theme.js";
import { modelPage } from "./models/page.js";
import { batchesPage } from "./pages/batches.js";
import { eventsPage } from "./pages/events.js";
import { logsPage } from "./pages/logs.js";
import { overviewPage } from "./pages/overview.js";
import { reportPage } from "./pages/report.js";
import { signInPage } from "./pages/sign-in.js";
import { splitsPage } from "./pages/splits.js";
import { weightsPage } from "./pages/weights.js";
import { timelinePage } from "./timeline/page.js";
import { toast } from "./ui/dialogs.js";

/** In the order of their tabs, and of the keys 1 to 0. */
const POOL_TABS = new Map(
  Object.entries({
    overview: overviewPage,
    events: eventsPage,
    logs: logsPage,
    usage: usagePage,
    keys: keysPage,
    chat: chatPage,
    timeline: timelinePage,
    splits: splitsPage,
    batches: batchesPage,
    weights: weightsPage,
    report: reportPage,
    audit: auditPage,
    people: peoplePage,
  }),
);

const LEAST_ROLES = { chat: "member", usage: "lead", keys: "lead", people: "lead" };

function tabs() {
  const isShown = ([name]) => may(LEAST_ROLES[name] ?? "viewer") && (name !== "people" || signIn.isOffered);
  const [shared, account] = [[...POOL_TABS].filter(isShown), me.isPerson ? [["account", accountPage]] : []];
  return new Map(may("viewer") ? [...shared, ...account] : [...account, ...shared]);
}

const byId = (id) => document.getElementById(id);
let shown = { id: null };
let visit = 0;

/** "#logs/org%2Fmodel" is the page "logs", about that model. */
function address() {
  const [name, ...rest] = location.hash.slice(1).split("/");
  let subject = rest.join("/") || undefined;
  try {
    subject &&= decodeURIComponent(subject);
  } catch {
    // A stray percent sign stands for itself.
  }
  if (name === "models" && subject && may("viewer")) return { name, subject, page: modelPage };
  const [[first, firstPage]] = tabs();
  return tabs().has(name) ? { name, subject, page: tabs().get(name) } : { name: first, page: firstPage };
}

function open(id, title, makePage) {
  if (shown.id === id) return;
  shown.leave?.();
  dropFeeds();
  for (const each of document.querySelectorAll("dialog")) each.close();
  shown = { id, ...makePage() };
  document.title = `${title} · poold`;
  byId("page").replaceChildren(shown.element);
  scrollTo(0, 0);
  shown.element.querySelector("[autofocus]")?.focus();
}

function draw() {
  const { name, subject, page } = address();
  const [isLocked, focused] = [pool.error?.status === 401, document.activeElement];
  if (isLocked) open("sign-in", "Sign in", signInPage);
  else if (pool.now) open(visit, subject ?? capitalised(name), () => page(subject));
  shown.update?.();
  pollFeeds();
  // The control that had the focus is gone, as with a deleted row. The keyboard goes on from the page.
  if (!focused.isConnected && document.activeElement === document.body) byId("page").focus({ preventScroll: true });

  const trouble = !isLocked && whyNotLive();
  const tab = (each) => h("a", { href: `#${each}`, "aria-current": each === name && "page" }, capitalised(each));
  patch(byId("tabs"), !isLocked && [...tabs().keys()].map(tab));
  patch(
    byId("connection"),
    !isLocked && h("span.chip", { class: trouble ? "bad" : "awake" }, trouble ? "Not live" : "Live"),
  );
  patch(byId("trouble"), trouble);
  byId("trouble").hidden = !trouble;
  byId("sign-out").title = me.name ? `Signed in as ${me.name}, with the role ${me.role}` : "";
  byId("sign-out").hidden = isLocked || !(adminKey.get() || me.isPerson);
}

function onKey(event) {
  const isBusy = event.target.closest("input, textarea, select, form") || document.querySelector("dialog");
  if (isBusy || event.ctrlKey || event.metaKey || event.altKey) return;
  const page = /^\d$/.test(event.key) && [...tabs().keys()][(Number(event.key) + 9) % 10];
  if (page) location.hash = page;
  if (event.key === "/") {
    event.preventDefault();
    document.querySelector("main [type=search], main .composer textarea")?.focus();
  }
}

addEventListener("hashchange", () => {
  visit++;
  draw();
});
addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
byId("sign-out").onclick = async () => {
  try {
    if (me.isPerson) await request("POST", "auth/logout");
    startOver();
  } catch (error) {
    toast(`You are still signed in. ${error.message}`, "bad");
  }
};
offerThemes(byId("theme"));
watch(draw);
refresh();
