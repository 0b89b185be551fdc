// The pool's GPUs as buttons, with which a model is pinned to some of one host's.

import { h } from "../core/dom.js";
import { deviceName, gib } from "../core/format.js";
import { pool } from "../core/pool.js";
import { memoryBar } from "../hosts/host.js";
import { button } from "../ui/widgets.js";

const HOSTS_SHOWN = 8;

/** @typedef {{ worker: string | null, gpus: number[] }} Pin */

/** @type {(pin: Pin, plan: any, choose: (pin: Pin) => void) => Content} */
export function gpuChoices(pin, plan, choose) {
  function gpuChoice(id, device) {
    const { index, total_bytes: total } = device;
    const name = `${id} ${deviceName(index)}`;
    const isPlanned = plan?.worker_id === id && plan.allocation.devices.includes(index);
    // GPUs that are given without a host hold on every host.
    const isHere = pin.worker ? pin.worker === id : index >= 0;
    // A host without GPUs is chosen by its name alone.
    const isPicked = isHere && (index < 0 || pin.gpus.includes(index));
    const others = isHere ? pin.gpus.filter((each) => each !== index) : [];
    const gpus = isPicked || index < 0 ? others : [...others, index];
    const amount = isPlanned ? `would take ${gib(plan.allocation.fraction * total)}` : gib(total);
    const label = [h("span.row.apart", {}, h("b", {}, name), h("small", {}, amount)), memoryBar(id, device)];
    return button(label, () => choose({ worker: isPicked && !gpus.length ? null : id, gpus }), {
      key: name,
      class: isPlanned && "planned",
      "aria-label": name,
      "aria-pressed": String(isPicked),
    });
  }

  const open = pool.workers.filter((each) => each.status === "ACTIVE" || each.worker_id === pin.worker);
  const shown = open.filter((each, place) => place < HOSTS_SHOWN || each.worker_id === pin.worker);
  return [
    shown.map((worker) => worker.gpu_info.map((device) => gpuChoice(worker.worker_id, device))),
    shown.length < open.length && h("small", {}, 'For another host, set "Only on this host" under the further fields.'),
  ];
}
