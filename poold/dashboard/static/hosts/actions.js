// Drains a host, lends some of its GPUs, takes them back, and forgets a host that is gone.

import { admin, named } from "../core/api.js";
import { h } from "../core/dom.js";
import { deviceName, plural, some } from "../core/format.js";
import { pool } from "../core/pool.js";
import { action } from "../ui/action.js";
import { formDialog, report } from "../ui/dialogs.js";
import { reasons } from "../ui/plan.js";
import { choice, field, note, tick, warnings } from "../ui/widgets.js";

const HOUR_S = 3600;
const DURATIONS = {
  "Until it is undrained": "",
  "1 hour": HOUR_S,
  "4 hours": 4 * HOUR_S,
  "12 hours": 12 * HOUR_S,
  "1 day": 24 * HOUR_S,
  "3 days": 72 * HOUR_S,
  "1 week": 168 * HOUR_S,
};

/** @param {WorkerView} worker */
export function hostActions(worker) {
  const { worker_id: id, status, lent_gpus: lent } = worker;
  const isGone = status === "INACTIVE" || pool.unreachable.has(id);
  const hasLent = Object.keys(lent).length > 0;
  const free = worker.gpu_info.map((each) => each.index).filter((index) => index >= 0 && !(index in lent));
  const inactive = status !== "ACTIVE" && `${id} is ${status === "DRAINING" ? "draining already" : "inactive"}.`;
  const undrain = async () => report((await admin("POST", named`workers/${id}/undrain`)).message);
  const forget = async () => report((await admin("DELETE", named`workers/${id}`)).message);
  return [
    action("Drain", id, () => drainDialog(id, "Drain"), { needs: "operator", blocked: inactive }),
    action("Lend", `GPUs of ${id}`, () => drainDialog(id, "Lend", free), {
      needs: "operator",
      blocked: inactive || (!free.length && `${id} has no GPU left to lend.`),
    }),
    action(
      "Undrain",
      id,
      Object.keys(lent).length > 1 && status !== "DRAINING" ? () => takeBackDialog(worker) : undrain,
      {
        needs: "operator",
        blocked: status !== "DRAINING" && !hasLent && `${id} is not drained, and has lent no GPU.`,
      },
    ),
    action("Forget", id, forget, {
      blocked: !isGone && `${id} is still running, and would join again. Drain it and stop its poold first.`,
      warning: "The models that only its config file defines are removed too.",
    }),
  ];
}

function gpuChoice(indices, legend) {
  const boxes = new Map(indices.map((index) => [index, h("input", { type: "checkbox" })]));
  const ticks = [...boxes].map(([index, box]) => tick(deviceName(index), box));
  const chosen = () => indices.filter((index) => boxes.get(index).checked).join(",") || null;
  return { chosen, element: ticks.length > 0 && h("fieldset", {}, h("legend", {}, legend), h("div.row", {}, ticks)) };
}

/** @type {(id: string, verb: "Drain" | "Lend", free?: number[]) => void} */
function drainDialog(id, verb, free = []) {
  const gpus = gpuChoice(free, "Their models move away, so that other programs can have them.");
  const check = () => verb === "Lend" && !gpus.chosen() && "Tick the GPUs to lend.";
  const lasting = choice("For", DURATIONS);
  const plan = async (signal) =>
    outlookOf(await admin("POST", named`workers/${id}/plan`, { gpu_id: gpus.chosen() }, signal));

  async function send() {
    const asked = { gpu_id: gpus.chosen(), for_s: Number(lasting.value) || null };
    const { moving, stuck } = await admin("POST", named`workers/${id}/drain`, asked);
    const what = asked.gpu_id ? `lends GPU ${asked.gpu_id}` : "is draining";
    const staying = Object.keys(stuck);
    report(
      `${id} ${what}.${moving.length ? ` ${plural(moving.length, "model")} will move.` : ""}`,
      staying.length ? [`These cannot move: ${some(staying)}.`] : [],
    );
  }

  const title = verb === "Lend" ? `Lend GPUs of ${id}?` : `Drain ${id}?`;
  formDialog({ title, verb, send, check, plan }, gpus.element, field("For", lasting));
}

/** Only a drain that empties its GPUs without any doubt is green. */
function outlookOf({ moving, places, stuck, warnings: doubts = [] }) {
  const staying = Object.entries(stuck);
  const where = (alias) =>
    Object.hasOwn(places, alias) ? `goes to ${places[alias].join("; ")}.` : "needs no new instance.";
  const tone = staying.length || doubts.length ? "off" : "good";
  return [
    !moving.length && !staying.length && note("No model runs there, so nothing moves.", "good"),
    staying.length > 0 && [
      note(`${plural(staying.length, "model")} cannot move, and will stay until there is room elsewhere.`, "warn"),
      reasons(staying),
    ],
    warnings(doubts),
    moving.length > 0 && [
      note(`${plural(moving.length, "model")} will move.`, tone),
      reasons(moving.map((alias) => [alias, where(alias)])),
    ],
  ];
}

function takeBackDialog({ worker_id: id, lent_gpus: lent }) {
  const gpus = gpuChoice(Object.keys(lent).map(Number), "Take back only these GPUs. With none ticked, all come back.");
  const send = async () =>
    report((await admin("POST", named`workers/${id}/undrain`, { gpu_id: gpus.chosen() })).message);
  formDialog({ title: `Undrain ${id}?`, verb: "Undrain", send }, gpus.element);
}
