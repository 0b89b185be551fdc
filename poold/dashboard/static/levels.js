// What a model or an instance is doing, in one word.

import { h } from "./dom.js";

const LEVELS = [
  { word: "Awake", tone: "awake" },
  { word: "Sleep 1", tone: "asleep", meaning: "Its weights are in host RAM" },
  { word: "Sleep 2", tone: "asleep", meaning: "Its engine runs, without weights" },
  { word: "Unloaded", tone: "off", meaning: "It has no process; a request starts it" },
];

const STATUSES = {
  STARTING: { word: "Starting", tone: "rising" },
  PENDING: { word: "Pending", tone: "warn" },
  STOPPING: { word: "Stopping", tone: "off" },
  STOPPED: { word: "Stopped", tone: "off" },
  ERROR: { word: "Error", tone: "bad" },
};

export function stateOf({ status, sleep_level: level, detail }) {
  if (status !== "RUNNING") return STATUSES[status] ?? { word: status, tone: "off" };
  const height = LEVELS.length - level;
  return detail === "waking" ? { word: "Waking", tone: "rising", height } : { ...LEVELS[level], height };
}

/** That of its most awake instance. */
export function stateOfModel(model) {
  const running = model.instances.filter((each) => each.status === "RUNNING");
  const [lightest] = running.sort((a, b) => a.sleep_level - b.sleep_level);
  return stateOf(model.status === "RUNNING" && lightest ? lightest : model);
}

/** Four rungs, all lit when awake. */
export function ladder({ word, tone, meaning, height = 0 }) {
  const rungs = LEVELS.map((_, rung) => h("i", { class: rung < height && "lit" }));
  return h("span.level", { class: tone, title: meaning }, h("span.rungs", { "aria-hidden": "true" }, rungs), word);
}
