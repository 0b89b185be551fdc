// A model's settings and instances, from its full view.

import { h } from "../core/dom.js";
import { capitalised, duration, facts, gib, number, placeName, shownValue } from "../core/format.js";
import { pool } from "../core/pool.js";
import { fitted } from "../ui/fitting.js";
import { ladder, stateOf } from "../ui/levels.js";
import { empty, table } from "../ui/widgets.js";
import { specOfView } from "./spec-form.js";

function isSet(value, schema) {
  if (value == null || value === schema.default) return false;
  return typeof value !== "object" || Object.values(value).some((each) => each != null);
}

const withoutNulls = (value) =>
  value.constructor === Object ? Object.fromEntries(Object.entries(value).filter(([, each]) => each != null)) : value;

export function settings(view, fields) {
  const spec = specOfView(view);
  const set = fields.filter(({ name, schema }) => name !== "alias" && isSet(spec[name], schema));
  const pairs = set.map(({ name, title }) =>
    h("div", { key: name }, h("dt", { title: name }, title), fitted(h("dd", {}, shownValue(withoutNulls(spec[name]))))),
  );
  return [h("dl.settings", {}, pairs), h("small", {}, "Every other field has its default.")];
}

export function sizing(view) {
  const sized = Map.groupBy(view.instances, (each) => each.allocation.sums);
  /** @param {[string, any[]]} group */
  const item = ([sums, [{ allocation, profile }]]) =>
    h(
      "p",
      {},
      `${capitalised(sums)}. `,
      profile?.max_model_len > 0 && `Its context is ${number(profile.max_model_len)} tokens. `,
      allocation.cache_bytes > 0 && `Its cache takes ${gib(allocation.cache_bytes)}.`,
    );
  return sized.size ? [...sized].map(item) : h("p.muted", {}, "It is sized when it is placed.");
}

/**
 * The summary is fresher than the view, and lists each host of an instance that spans several.
 * @type {(model: ModelSummary, view: any, ofCanary: any[]) => Content}
 */
export function instanceTable(model, view, ofCanary) {
  const reports = new Map([...view.instances, ...ofCanary].map((each) => [each.id, each]));
  const rows = model.instances.map((each) => {
    const report = reports.get(each.id) ?? {};
    const isCanary = ofCanary.includes(report) && !view.instances.some(({ id }) => id === each.id);
    const spare = report.spare && `a spare, since ${report.spare}`;
    const remark = isCanary ? "canary" : (each.is_outdated && "to be replaced") || spare;
    return [
      each.id,
      [placeName(each.worker_id, each.devices), h("small", {}, facts(each.id, remark))],
      [ladder(stateOf(each)), h("small", {}, each.detail !== "waking" && each.detail)],
      gib(each.held_bytes),
      report.capacity ? `${each.running} of ${report.capacity}` : "–",
      each.queued,
      duration(report.start_s),
      duration(report.ttft_avg),
      report.crashes ?? "–",
      report.last_used ? `${duration(Math.max(pool.now - report.last_used, 1))} ago` : "never",
    ];
  });
  const headings = [
    "Instance",
    "State",
    "#Holds",
    "#Running",
    "#Queued",
    "#Last start",
    "#First token",
    "#Crashes",
    "#Last used",
  ];
  return rows.length ? table(headings, rows) : empty("It has no instance.");
}
