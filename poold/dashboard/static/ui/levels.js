// What a model or an instance is doing, in plain words. `group` is what the overview counts it as.

import { h } from "../core/dom.js";
import { pool } from "../core/pool.js";

/** @typedef {{ word: string, tone: string, group: string, height?: number, meaning?: string }} State */

/** @type {Record<string, State>} */
export const STATES = {
  awake: { word: "Awake", tone: "awake", group: "awake", height: 4 },
  waking: { word: "Waking", tone: "rising", group: "waking", height: 3 },
  paused: { word: "Paused", tone: "warn", group: "paused", height: 3, meaning: "It sleeps with its requests kept" },
  sleep1: { word: "Sleep 1", tone: "asleep", group: "asleep", height: 3, meaning: "Its weights are in host RAM" },
  sleep2: { word: "Sleep 2", tone: "asleep", group: "asleep", height: 2, meaning: "Its engine runs, without weights" },
  starting: { word: "Starting", tone: "rising", group: "starting" },
  unloaded: { word: "Unloaded", tone: "off", group: "unloaded", height: 1, meaning: "A request starts it" },
  stopping: { word: "Stopping", tone: "off", group: "stopping" },
  failing: { word: "Failing", tone: "bad", group: "failed", meaning: "The remote service failed its last calls" },
  failed: { word: "Failed", tone: "bad", group: "failed" },
  unreachable: { word: "Unreachable", tone: "bad", group: "unreachable", meaning: "Its host does not answer" },
};
const WITHOUT_INSTANCES = {
  STOPPED: { word: "Stopped", tone: "off", group: "stopped", meaning: "It refuses requests until it is loaded" },
  STARTING: STATES.starting,
  PENDING: { word: "Pending", tone: "warn", group: "pending", meaning: "No host can take it yet" },
  ERROR: STATES.failed,
};
const ON_DEMAND = { word: "On demand", tone: "off", group: "unloaded", meaning: "Its first request places it" };
const LIGHTEST_FIRST = Object.values(STATES);

/** @type {(instance: Instance) => State} */
export const stateOf = (instance) =>
  pool.unreachable.has(instance.worker_id) ? STATES.unreachable : (STATES[instance.activity] ?? STATES.starting);

/** @type {(model: ModelSummary) => Instance[]} */
const staying = (model) => model.instances.filter((each) => !each.follows && each.activity !== "stopping");

/** @type {(model: ModelSummary) => Instance[]} */
export const replicasOf = (model) => staying(model).filter((each) => !each.is_spare);

/** @type {(model: ModelSummary) => Instance[]} */
export const sparesOf = (model) => staying(model).filter((each) => each.is_spare);

/**
 * The replicas, and the spares that have an engine. The others say nothing of the model, since it serves without them.
 * @type {(model: ModelSummary) => Instance[]}
 */
export const servingOf = (model) =>
  staying(model).filter((each) => !each.is_spare || STATES[each.activity]?.height > STATES.unloaded.height);

/**
 * That of its most awake instance.
 * @type {(model: ModelSummary) => State}
 */
export function stateOfModel(model) {
  const states = servingOf(model).map(stateOf);
  if (model.status === "STOPPED" || !states.length) {
    return model.status === "PENDING" && !model.error
      ? ON_DEMAND
      : (WITHOUT_INSTANCES[model.status] ?? STATES.starting);
  }
  const lightest = LIGHTEST_FIRST.find((state) => states.includes(state));
  const awake = states.filter((state) => state === STATES.awake).length;
  const { length: wanted } = replicasOf(model);
  return awake && awake < wanted ? { ...lightest, word: `${awake} of ${wanted} awake` } : lightest;
}

/**
 * Four rungs, all lit when awake.
 * @type {(state: State) => HTMLElement}
 */
export function ladder({ word, tone, meaning, height = 0 }) {
  const rungs = [0, 1, 2, 3].map((rung) => h("i", { class: rung < height && "lit" }));
  return h("span.level", { class: tone, title: meaning }, h("span.rungs", { "aria-hidden": "true" }, rungs), word);
}
