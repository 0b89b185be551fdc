// Draws periods: for each GPU, one lane for each model that was on it.

import { h } from "../core/dom.js";
import { clock, deviceName, duration, moment, sum } from "../core/format.js";
import { STATES } from "../ui/levels.js";
import { modelLink } from "../ui/widgets.js";

const WIDTH = 1000;
const NARROWEST = 1.5;
/** Of a lane of 24: a model is drawn the taller, the more of the GPU it holds. */
const HEIGHTS = {
  awake: 18,
  waking: 18,
  starting: 18,
  failing: 5,
  failed: 5,
  paused: 11,
  sleep1: 8,
  sleep2: 5,
  stopping: 5,
  unloaded: 2,
};
const KEY = {
  awake: "Awake",
  rising: "Starting or waking",
  asleep: "Asleep",
  warn: "Paused",
  off: "Unloaded",
  bad: "Failed",
};

export const laneLegend = () => [
  Object.entries(KEY).map(([tone, text]) => h("span.chip", { class: tone }, text)),
  h("span.chip.waits", {}, "Requests wait"),
];

export const stateOfPeriod = (period) => STATES[period.activity] ?? STATES.starting;

/** `gpus` are { workerId, index }, and `span` is { from, to }. */
export function lanes(gpus, periods, span) {
  const byWorker = Map.groupBy(periods, (each) => each.worker_id);
  const ticks = [0, 1, 2, 3, 4].map((step) => span.from + (step * (span.to - span.from)) / 4);
  const tickName = (time) => (span.to - span.from > 6 * 3600 ? moment(time).slice(5, 16) : clock(time));
  const axis = ticks.map((time, step) => h("small", {}, step === 4 ? "now" : tickName(time)));

  function gpu({ workerId, index }) {
    const name = `${workerId} ${index === null ? "without a GPU" : deviceName(index)}`;
    const isHere = (each) => (index === null ? !each.devices.length : each.devices.includes(index));
    const models = [...Map.groupBy((byWorker.get(workerId) ?? []).filter(isHere), (each) => each.model)];
    models.sort(([a], [b]) => a.localeCompare(b));
    return h(
      "div.gpu-lanes",
      { key: name, role: "group", "aria-label": name },
      h("h3", {}, name, !models.length && h("small", {}, " held no model")),
      models.map(([model, own]) => lane(model, own, span)),
    );
  }

  return [h("div.lane.axis", { key: "axis", "aria-hidden": "true" }, h("span"), h("div", {}, axis)), gpus.map(gpu)];
}

function lane(model, periods, { from, to }) {
  const x = (time) => (WIDTH * (Math.max(time ?? to, from) - from)) / (to - from);
  const box = (period, top, height) => {
    const width = Math.max(x(period.ended) - x(period.began), NARROWEST);
    return `M${Math.min(x(period.began), WIDTH - width).toFixed(1)} ${top}h${width.toFixed(1)}v${height}h-${width.toFixed(1)}z`;
  };
  const lasting = (some) => duration(sum(some, (each) => (each.ended ?? to) - Math.max(each.began, from)));
  const heightOf = (activity) => HEIGHTS[activity] ?? 18;
  // The short states come last, so that a long one does not cover them.
  const byActivity = [...Map.groupBy(periods, (each) => each.activity)].sort(([a], [b]) => order(a) - order(b));
  const awaited = periods.filter((each) => each.is_awaited);
  const shapes = byActivity.map(([activity, some]) => {
    const d = some.map((each) => box(each, 18 - heightOf(activity), heightOf(activity))).join("");
    return h("path", { key: activity, class: stateOfPeriod(some[0]).tone, d });
  });
  const told = byActivity.map(([, some]) => `${stateOfPeriod(some[0]).word.toLowerCase()} for ${lasting(some)}`);
  if (awaited.length) told.push(`requests waited for ${lasting(awaited)}`);
  const props = {
    viewBox: `0 0 ${WIDTH} 24`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `${model}: ${told.join(", ")}`,
  };
  const waits = h("path.waits", { key: "waits", d: awaited.map((each) => box(each, 20, 4)).join("") });
  const { worker_id: worker, devices } = periods[0];
  const about = { "data-model": model, "data-worker": worker, "data-device": devices[0] };
  return h("div.lane", { key: model }, modelLink(model), h("svg", { ...props, ...about }, shapes, waits));
}

const order = (activity) => -["awake", "sleep1", "sleep2", "unloaded"].indexOf(activity);
