// Each host, and each of its GPUs as a bar of what holds the memory.

import { workerAction } from "./actions.js";
import { h } from "./dom.js";
import { deviceName, duration, gib, sum } from "./format.js";
import { stateOf } from "./levels.js";
import { instances, pool } from "./pool.js";
import { badge, note } from "./widgets.js";

const TONES = { ACTIVE: "awake", DRAINING: "warn", INACTIVE: "bad" };
const USES = { awake: "Awake", rising: "Starting or waking", asleep: "Asleep", foreign: "Other programs" };

export const legend = () => Object.entries(USES).map(([use, text]) => h("span.chip", { class: use }, text));

export const residentsOf = (worker, device) =>
  instances().filter((each) => each.worker_id === worker.worker_id && each.allocation.devices.includes(device.index));

export function memoryBar(device, residents) {
  const parts = residents.map((each) => {
    const { tone, word } = stateOf(each);
    return { key: each.id, name: each.model, bytes: each.held_bytes, use: tone in USES ? tone : "asleep", word };
  });
  parts.push({ key: "foreign", name: USES.foreign, bytes: device.foreign_bytes, use: "foreign", word: "Not poold's" });
  const held = parts.filter((part) => part.bytes > 0);
  const told = (part) => `${part.name}: ${part.word.toLowerCase()}, ${gib(part.bytes)}`;
  const segments = held.map((part) => {
    const share = part.bytes / device.total_bytes;
    const label = share > 0.14 && [h("b", {}, part.name), h("span", {}, gib(part.bytes))];
    return h("span", { key: part.key, class: part.use, title: told(part), style: { width: `${100 * share}%` } }, label);
  });
  return h("span.bar", { role: "img", "aria-label": held.map(told).join("; ") || "Empty" }, segments);
}

function gpu(worker, device) {
  const residents = residentsOf(worker, device);
  const used = sum(residents, (each) => each.held_bytes) + device.foreign_bytes;
  const chip = (each) =>
    h("span.chip", { key: each.id, class: stateOf(each).tone, title: stateOf(each).word }, each.model);
  return h(
    "div.gpu",
    { key: `gpu ${device.index}`, role: "group", "aria-label": `${worker.worker_id} ${deviceName(device.index)}` },
    h(
      "div.row.apart",
      {},
      h("span", {}, h("b", {}, deviceName(device.index)), " ", h("span.muted", {}, device.name)),
      h(
        "span.muted",
        {},
        `${gib(used)} of ${gib(device.total_bytes)}`,
        device.kind === "gpu" && ` · ${device.utilization}% busy`,
      ),
    ),
    memoryBar(device, residents),
    h("div.row", {}, residents.length ? residents.map(chip) : h("small", {}, "No models")),
  );
}

export function host(worker) {
  const { worker_id: id, status, last_seen: seen } = worker;
  const lost = status === "INACTIVE";
  const labels = Object.entries(worker.labels).map(([name, value]) => `${name}=${value}`);
  const facts = [worker.worker_url, ...labels, lost && seen && `last seen ${duration(pool.now - seen)} ago`];
  return h(
    "article.host",
    { key: id, class: lost && "lost" },
    h(
      "div.row",
      {},
      h("h3", {}, id),
      badge(status.toLowerCase(), TONES[status]),
      h("small.grow", {}, facts.filter(Boolean).join(" · ")),
      workerAction(worker),
    ),
    worker.error && note(worker.error),
    h(
      "div.gpus",
      {},
      worker.gpu_info.map((device) => gpu(worker, device)),
    ),
  );
}
