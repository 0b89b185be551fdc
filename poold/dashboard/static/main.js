// The frame around the pages.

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
import { isPhone } from "./ui/fitting.js";
import { button } from "./ui/widgets.js";

/** @type {Record<string, Record<string, (subject?: string) => Page>>} The pages, by what people come to do. */
const GROUPS = {
  Operate: { overview: overviewPage, splits: splitsPage, weights: weightsPage },
  Diagnose: { timeline: timelinePage, events: eventsPage, logs: logsPage, report: reportPage },
  Govern: { keys: keysPage, usage: usagePage, people: peoplePage, audit: auditPage },
  Use: { account: accountPage, chat: chatPage, batches: batchesPage },
};
const PAGES = Object.assign({}, ...Object.values(GROUPS));
const LEAST_ROLES = {
  account: "member",
  chat: "member",
  batches: "member",
  usage: "lead",
  keys: "lead",
  people: "lead",
};

const isShown = (name) =>
  may(LEAST_ROLES[name] ?? "viewer") && (name !== "people" || signIn.isOffered) && (name !== "account" || me.isPerson);

/** Who cannot see the pool has come to use it, so that group is first. */
function groups() {
  const ordered = Object.entries(may("viewer") ? GROUPS : { Use: GROUPS.Use, ...GROUPS });
  const shown = ordered.map(([title, pages]) => ({ title, names: Object.keys(pages).filter(isShown) }));
  return shown.filter(({ names }) => names.length);
}

/** In the order of the keys 1 to 0. */
const tabs = () => groups().flatMap(({ names }) => names);

function navigation(current) {
  const tab = (name) => h("a", { href: `#${name}`, "aria-current": name === current && "page" }, capitalised(name));
  return groups().map(({ title, names }) => h("div", {}, h("small", {}, title), names.map(tab)));
}

/** On a phone, the sections of a page lie several screens apart. */
function shortcuts() {
  const sections = [...byId("page").querySelectorAll(".card:has(> header)")].filter((each) => each.checkVisibility());
  const jump = (section) => button(section.ariaLabel, () => section.scrollIntoView());
  return sections.length > 2 && sections.map(jump);
}

const byId = (id) => document.getElementById(id);
const focus = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector))?.focus();
/** @type {Partial<Page> & { id: string | number | null }} */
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
  const [first] = tabs();
  return tabs().includes(name) ? { name, subject, page: PAGES[name] } : { name: first, page: PAGES[first] };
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
  focus("main [autofocus]");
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
  patch(byId("tabs"), !isLocked && navigation(name));
  patch(byId("sections"), isPhone() && shortcuts());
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
  const page = /^\d$/.test(event.key) && tabs()[(Number(event.key) + 9) % 10];
  if (page) location.hash = page;
  if (event.key === "/") {
    event.preventDefault();
    focus("main [type=search], main .composer textarea");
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
