// The page of one model: #models/ALIAS.

import { admin, named, nullIfGone, read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { facts } from "../core/format.js";
import { modelNamed, pool } from "../core/pool.js";
import { trafficOf } from "../core/traffic.js";
import { eventFeed } from "../pages/events.js";
import { logView } from "../pages/logs.js";
import { requestsView } from "../timeline/requests.js";
import { action, whyFixed } from "../ui/action.js";
import { report } from "../ui/dialogs.js";
import { eventList } from "../ui/event-list.js";
import { ladder, stateOfModel } from "../ui/levels.js";
import { binsOf, chart, MEASURES } from "../ui/plots.js";
import { card, empty, loaded, note, warnings } from "../ui/widgets.js";
import { modelActions, reportChange } from "./actions.js";
import { examples } from "./calling.js";
import { canaryView } from "./canary.js";
import { instanceTable, settings, sizing } from "./details.js";
import { change, editModel } from "./edit.js";
import { historyTable } from "./history.js";
import { whereItRuns } from "./list.js";
import { specFields } from "./spec-form.js";
import { startCanary } from "./start-canary.js";

/** @type {(alias: string) => Page} */
export function modelPage(alias) {
  const whileItExists = (subject) => () => (modelNamed(alias) ? subject(modelNamed(alias)) : null);
  const view = new Feed(() => read(named`models/${alias}`).catch(nullIfGone), {
    subject: whileItExists((model) => [model.version, model.status, model.instances.length]),
  });
  const history = new Feed(() => read(named`models/${alias}/history`).catch(nullIfGone), {
    everyS: 30,
    subject: whileItExists((model) => (model.is_managed ? model.version : null)),
  });
  const fields = new Feed(specFields, { everyS: Infinity });
  const events = eventFeed(() => ({ model: alias, limit: 12 }));
  const [traffic, requests, logs] = [trafficOf(() => [alias]), requestsView(alias, 10), logView(() => alias)];
  const canary = canaryView(alias);
  const parts = Object.fromEntries(
    "head trouble instances settings sizing charts events history calling"
      .split(" ")
      .map((name) => [name, h("div.stack")]),
  );
  const missing = h(
    "div",
    {},
    empty([`There is no model ${alias}. `, h("a", { href: "#overview" }, "See all models")]),
  );
  const whole = h(
    "div.stack",
    {},
    h("section.card.stack", { "aria-label": alias }, parts.head, parts.trouble),
    canary.element,
    card("Instances", [], parts.instances),
    h("div.halves", {}, card("Settings", [], parts.settings), card("Sizing", [], parts.sizing)),
    card(
      "Waits and speed",
      h("a", { href: named`#timeline/${alias}` }, "Its timeline"),
      h("div.stack", {}, parts.charts, requests.element),
    ),
    h("div.halves", {}, card("Recent events", [], parts.events), card("Logs", logs.tools, logs.box)),
    card("History", [], parts.history),
    card("How to call it", h("a", { href: named`#chat/${alias}` }, "Open in chat"), parts.calling),
  );

  function update() {
    const model = modelNamed(alias);
    [missing.hidden, whole.hidden] = [Boolean(model), !model];
    if (!model) return;
    const bins = binsOf(traffic(), traffic().models.get(alias));
    const charts = Object.keys(MEASURES).map((name) => chart(name, bins));
    const drawn = {
      head: head(model, view.data),
      trouble: trouble(model, view.data),
      instances: loaded(view, (full) => instanceTable(model, full, canary.instances())),
      settings: loaded(view, (full) => settings(full, fields.data ?? [])),
      sizing: loaded(view, sizing),
      charts: h("div.charts", {}, charts),
      events: loaded(events, eventList),
      history: model.is_managed ? loaded(history, historyTable) : empty("Its worker keeps no history."),
      calling: examples(model),
    };
    for (const [name, content] of Object.entries(drawn)) patch(parts[name], content);
    canary.update();
    requests.update();
    logs.update();
  }

  pool.watched = alias;
  const leave = () => Object.assign(pool, { watched: null });
  return { element: h("div", {}, missing, whole), update, leave };
}

/** @type {(model: ModelSummary, view: any) => Content} */
function head(model, view) {
  const { alias, files } = model;
  const source =
    view && (view.fake ? "The fake engine" : (view.model_path ?? view.model_name ?? view.url ?? view.command[0]));
  const running = model.has_canary && `${alias} has a canary. Promote or abort that first.`;
  const fixed = whyFixed(alias, files) || (!model.is_managed && `${alias} was started on a worker directly.`);
  const whyNoCanary =
    (!model.is_managed && fixed) || running || (model.status === "STOPPED" && `${alias} is stopped. Load it first.`);
  const isPinned = Boolean(view?.gpu_id || view?.pinned_worker_id);
  const isFromHub = view?.model_name && !view.model_path && !view.fake;

  async function unpin() {
    if (!fixed) return change(alias, { gpu_id: null, worker_id: null });
    await admin("POST", "models/load", { model_id: alias, unpin: true });
    report(`${alias} has the GPUs of its config file again.`);
  }

  async function update() {
    const updated = await admin("POST", named`models/${alias}/update`);
    if (updated.version === model.version) report(updated.warnings.join(" "));
    else await reportChange(updated);
  }

  const { remove, ...others } = modelActions(model);
  return [
    h("div.title", {}, h("h2", {}, alias), ladder(stateOfModel(model))),
    h("p.muted", {}, facts(source, whereItRuns(model), `version ${model.version}`)),
    h(
      "div.row.tight",
      {},
      action("Edit", alias, () => editModel(alias), {
        class: "primary",
        "aria-label": null,
        blocked: fixed || running,
      }),
      action("Start a canary", `of ${alias}`, () => startCanary(alias), { blocked: whyNoCanary }),
      Object.values(others),
      action("Unpin", alias, unpin, {
        blocked:
          (!isPinned && !model.has_load_pin && `${alias} is pinned to no host or GPU.`) ||
          (!model.has_load_pin && fixed),
        warning: "poold chooses its host and GPUs from now on. An engine that was pinned to GPUs is replaced.",
      }),
      action("Update", alias, update, {
        blocked: !isFromHub && `${alias} is not loaded from the Hub, so it has no newer commit.`,
        warning: "If its branch has a newer commit, its engines are replaced one at a time.",
      }),
      remove,
    ),
    fixed && note(fixed, "off"),
  ];
}

/** @type {(model: ModelSummary, view: any) => Content} */
function trouble(model, view) {
  const excerpt = view?.instances.map((each) => each.log_excerpt).find(Boolean);
  return [
    model.error && model.status !== "STOPPED" && note(model.error, model.status === "ERROR" ? "bad" : "warn"),
    warnings([...(view?.warnings ?? []), view?.rolled_back, openEngines(view)].filter(Boolean)),
    excerpt && h("pre.log", { key: "excerpt", tabindex: 0 }, excerpt),
  ];
}

function openEngines(view) {
  const isOpen = view?.instances.some((each) => each.is_open);
  return isOpen && "An engine from an older poold is open to every user of its host. Restart the model to close it.";
}
