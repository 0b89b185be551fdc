// Each host, and each of its GPUs as a bar of what holds the memory.

import { h } from "../core/dom.js";
import { deviceName, duration, facts, gib, moment, sum } from "../core/format.js";
import { pool, residentsOf } from "../core/pool.js";
import { stateOf } from "../ui/levels.js";
import { badge, note } from "../ui/widgets.js";
import { hostActions } from "./actions.js";

const STATUSES = { ACTIVE: ["active", "awake"], DRAINING: ["draining", "warn"], INACTIVE: ["inactive", "bad"] };
const USES = { awake: "Awake", rising: "Starting or waking", asleep: "Asleep", foreign: "Other programs" };

export const legend = () => Object.entries(USES).map(([use, text]) => h("span.chip", { class: use }, text));

const untilText = (time) => (time ? ` until ${moment(time).slice(0, 16)}` : "");

/** @type {(workerId: string, device: Device) => HTMLElement} */
export function memoryBar(workerId, device) {
  const parts = residentsOf(workerId, device.index).map((each) => {
    const { tone, word } = stateOf(each);
    return { key: each.id, name: each.model, bytes: each.held_bytes, use: tone === "off" ? "asleep" : tone, word };
  });
  parts.push({ key: "foreign", name: USES.foreign, bytes: device.foreign_bytes, use: "foreign", word: "Not poold's" });
  const held = parts.filter((part) => part.bytes > 0);
  const told = (part) => `${part.name}: ${part.word.toLowerCase()}, ${gib(part.bytes)}`;
  const segments = held.map((part) => {
    const share = part.bytes / device.total_bytes;
    // A narrow segment would show the organisation alone, which many models share.
    const label = share > 0.14 && [h("b", {}, part.name.split("/").findLast(Boolean)), h("span", {}, gib(part.bytes))];
    return h("span", { key: part.key, class: part.use, title: told(part), style: { width: `${100 * share}%` } }, label);
  });
  return h("span.bar", { role: "img", "aria-label": held.map(told).join("; ") || "Empty" }, segments);
}

/** @type {(worker: WorkerView, device: Device) => HTMLElement} */
function gpu({ worker_id: id, lent_gpus: lent }, device) {
  const residents = residentsOf(id, device.index);
  const used = sum(residents, (each) => each.held_bytes) + device.foreign_bytes;
  const chip = (each) =>
    h("span.chip", { key: each.id, class: stateOf(each).tone, title: stateOf(each).word }, each.model);
  const name =
    device.index in lent ? badge(`lent${untilText(lent[device.index])}`, "warn") : h("span.muted", {}, device.name);
  return h(
    "div.gpu",
    { key: `gpu ${device.index}`, role: "group", "aria-label": `${id} ${deviceName(device.index)}` },
    h(
      "div.row.apart",
      {},
      h("span", {}, h("b", {}, deviceName(device.index)), " ", name),
      h(
        "span.muted",
        {},
        facts(`${gib(used)} of ${gib(device.total_bytes)}`, device.kind === "gpu" && `${device.utilization}% busy`),
      ),
    ),
    memoryBar(id, device),
    h("div.row", {}, residents.length ? residents.map(chip) : h("small", {}, "No models")),
  );
}

/** @type {(worker: WorkerView) => HTMLElement} */
export function host(worker) {
  const { worker_id: id, status, last_seen: seen } = worker;
  const silence = pool.unreachable.get(id);
  const [word, tone] = silence ? ["unreachable", "bad"] : (STATUSES[status] ?? [status.toLowerCase(), "off"]);
  const labels = Object.entries(worker.labels).map(([name, value]) => `${name}=${value}`);
  const trouble = silence ?? worker.error;
  return h(
    "article.host",
    { key: id, "aria-label": id, class: tone === "bad" && "lost" },
    h(
      "div.row",
      {},
      h("h3", {}, id),
      badge(word + (word === "draining" ? untilText(worker.drained_until) : ""), tone),
      h("small.grow", {}, facts(worker.worker_url, labels, seen && `last seen ${duration(pool.now - seen)} ago`)),
      h("div.row.tight", {}, hostActions(worker)),
    ),
    trouble && note(trouble),
    h(
      "div.gpus",
      { key: "gpus" },
      worker.gpu_info.map((device) => gpu(worker, device)),
    ),
  );
}
