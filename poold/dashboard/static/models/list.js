// The list of models. Every row has the same height and the same buttons, so that nothing moves under the pointer.

import { h } from "../core/dom.js";
import { facts, placeName, plural, sum } from "../core/format.js";
import { ladder, replicasOf, sparesOf, stateOfModel } from "../ui/levels.js";
import { binsOf, lately, MEASURES, plot } from "../ui/plots.js";
import { modelLink } from "../ui/widgets.js";
import { modelActions } from "./actions.js";

const HEADINGS = ["Model", "State", "Requests", "Queue", "First token", "Actions"];

/** @type {(models: ModelSummary[], traffic: any) => HTMLElement} */
export const modelList = (models, traffic) =>
  h(
    "div.models",
    { role: "table", "aria-label": "Models" },
    h(
      "div.model.head",
      { role: "row" },
      HEADINGS.map((text) => h("span", { role: "columnheader" }, text)),
    ),
    models.map((model) => row(model, binsOf(traffic, traffic.models.get(model.alias)))),
  );

/** @type {(model: ModelSummary) => string} */
export function whereItRuns(model) {
  const { length: spares } = sparesOf(model);
  return facts(whereReplicasRun(model), spares && plural(spares, "spare"));
}

/** @param {ModelSummary} model */
function whereReplicasRun(model) {
  const { length } = replicasOf(model);
  if (model.status !== "STOPPED" && length < model.min_replicas)
    return `${length} of ${plural(model.min_replicas, "replica")}`;
  if (length > 1) return plural(length, "replica");
  const staying = model.instances.filter((each) => !each.is_spare && each.activity !== "stopping");
  return staying.map((each) => placeName(each.worker_id, each.devices)).join(" and ") || "no instance";
}

/** @type {(model: ModelSummary, bins: any) => HTMLElement} */
function row(model, bins) {
  const { alias, instances, status } = model;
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
  const { load, wake, sleep } = modelActions(model);
  const running = sum(instances, (each) => each.running);
  const error = status !== "STOPPED" && model.error;
  const doing =
    error ||
    instances.find((each) => !each.is_spare && each.detail && each.detail !== "waking")?.detail ||
    (running > 0 && `${running} running`) ||
    (model.always_on && "always on");
  return h(
    "div.model",
    { key: alias, role: "row", "aria-label": alias },
    cell("name", modelLink(alias), h("small", {}, whereItRuns(model))),
    cell("state", ladder(stateOfModel(model)), h("small", { class: error && "why", title: doing }, doing)),
    figure("requests"),
    figure(
      "queue",
      sum(instances, (each) => each.queued),
    ),
    figure("ttft"),
    cell("act", load, wake, sleep),
  );
}
