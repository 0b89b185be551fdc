// The list of models, and the dialog that shows one in full.

import { modelActions } from "./actions.js";
import { named } from "./api.js";
import { h, patch } from "./dom.js";
import { eventList } from "./events.js";
import { deviceName, duration, gib, plural, sum } from "./format.js";
import { ladder, stateOf, stateOfModel } from "./levels.js";
import { binsOf, chart, lately, MEASURES, plot } from "./plots.js";
import { pool, watch } from "./pool.js";
import { button, dialog, note, table } from "./widgets.js";

const HEADINGS = ["Model", "Level", "Requests", "Queue", "First token", ""];

const pointsOf = (model) => pool.history.models.get(model.alias) ?? [];
const placeOf = (instance) => [instance.worker_id, instance.allocation.devices.map(deviceName).join(", ")].join(" ");
const toneOfError = (model) => (model.status === "PENDING" ? "warn" : "bad");

export const modelList = (models) =>
  h(
    "div.models",
    { role: "table", "aria-label": "Models" },
    h(
      "div.model.head",
      { role: "row" },
      HEADINGS.map((text) => h("span", { role: "columnheader" }, text)),
    ),
    models.map(row),
  );

function row(model) {
  const { alias, instances } = model;
  const bins = binsOf(pointsOf(model));
  const cell = (tone, ...children) => h("div", { role: "cell", class: tone }, children);
  const figure = (name, value = lately(name, bins)) => {
    const { title, show } = MEASURES[name];
    return cell(
      "figure",
      h("small", {}, title),
      h("span", { class: !value && "muted" }, show(value)),
      plot(name, bins).svg,
    );
  };
  const { sleep, wake, load } = modelActions(model);
  const where = instances.length > 1 ? plural(instances.length, "instance") : instances.map(placeOf);
  const running = sum(instances, (each) => each.inflight_requests);
  const details = instances.map((each) => each.detail);
  const doing = details.find((text) => text && text !== "waking") ?? (running > 0 && `${running} running`);
  return h(
    "div.model",
    { key: alias, role: "row", "aria-label": alias },
    cell(
      "name",
      button(alias, () => showModel(alias), { class: "link" }),
      h("small", {}, where),
    ),
    cell("state", ladder(stateOfModel(model)), h("small", { title: doing }, doing || (model.always_on && "always on"))),
    figure("requests"),
    figure(
      "queue",
      sum(instances, (each) => each.queued_requests),
    ),
    figure("ttft"),
    cell("act", load || wake || sleep),
    model.error && cell("why", note(model.error, toneOfError(model))),
  );
}

function showModel(alias) {
  const body = h("div.stack");
  const shown = dialog(alias, body);
  function draw() {
    const model = pool.models.find((each) => each.alias === alias);
    if (model) patch(body, inFull(model));
    else shown.close();
  }
  shown.addEventListener("close", watch(draw));
  draw();
}

function inFull(model) {
  const { alias, instances } = model;
  const bins = binsOf(pointsOf(model));
  const source = model.fake ? "The fake engine" : (model.model_path ?? model.model_name);
  const excerpt = instances.map((each) => each.log_excerpt).find(Boolean);
  const rows = instances.map((each) => [
    [placeOf(each), h("small", {}, each.detail ?? each.id)],
    ladder(stateOf(each)),
    gib(each.held_bytes),
    `${each.inflight_requests} of ${each.capacity}`,
    each.queued_requests,
    each.crashes,
    each.last_used ? `${duration(Math.max(pool.now - each.last_used, 1))} ago` : "never",
  ]);
  return [
    h("p.muted", {}, source, model.sources.length > 0 && `, defined by ${model.sources.join(" and ")}`),
    h(
      "div.row",
      { key: "actions" },
      Object.values(modelActions(model)),
      h("span.grow"),
      h("a", { href: named`#logs/${alias}` }, "Logs"),
      h("a", { href: named`#chat/${alias}` }, "Chat"),
    ),
    model.error && note(model.error, toneOfError(model)),
    excerpt && h("pre.log", { key: "excerpt", tabindex: 0 }, excerpt),
    h(
      "div.charts",
      { key: "charts" },
      Object.keys(MEASURES).map((name) => chart(name, bins)),
    ),
    rows.length > 0 && table(["Instance", "Level", "#Holds", "#Running", "#Queued", "#Crashes", "#Last used"], rows),
    eventList(pool.events.filter((event) => event.model === alias).slice(0, 5)),
  ];
}
