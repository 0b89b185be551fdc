// The buttons that change models and workers.

import { admin, named } from "./api.js";
import { redraw, refresh } from "./pool.js";
import { button, confirmed, toast } from "./widgets.js";

const underWay = new Set();

/** A sleep waits for requests and a wake for room, so a button shows that it is busy, and the rest go on working. */
function action(label, subject, send, { warning, ...props } = {}) {
  const id = `${label} ${subject}`;
  async function run() {
    if (underWay.has(id) || (warning && !(await confirmed(label, subject, warning)))) return;
    underWay.add(id);
    redraw();
    try {
      const reply = await send();
      const stuck = Object.entries(reply.stuck ?? {}).map(([alias, why]) => `${alias}: ${why}`);
      const doubts = [...stuck, ...(reply.warnings ?? [])];
      toast([reply.message ?? `${subject} is being loaded.`, ...doubts].join("\n"), doubts.length ? "warn" : "good");
    } catch (error) {
      toast(error.message, "bad");
    }
    underWay.delete(id);
    refresh();
  }
  return button(label, run, { "aria-label": id, "aria-busy": String(underWay.has(id)), ...props });
}

export function modelActions({ alias, status, instances, always_on }) {
  const post = (verb, body) => () => admin("POST", named`models/${alias}/${verb}`, body);
  const runs = status === "RUNNING";
  const levels = instances.filter((each) => each.status === "RUNNING").map((each) => each.sleep_level);
  const sleep = (label, level) =>
    runs && !always_on && Math.min(...levels) < level && action(label, alias, post("sleep", { level }));
  const load = () => admin("POST", "models/load", { model_id: alias });
  return {
    sleep: sleep("Sleep", 1),
    wake: runs && Math.max(...levels) > 0 && action("Wake", alias, post("wake")),
    load: !runs && status !== "STARTING" && action("Load", alias, load),
    level2: sleep("Sleep 2", 2),
    unload: sleep("Unload", 3),
    restart: runs && action("Restart", alias, post("restart"), { warning: "Its engines are replaced one at a time." }),
    stop: status !== "STOPPED" && action("Stop", alias, post("stop"), { warning: "It refuses requests until loaded." }),
    remove: action("Delete", alias, () => admin("DELETE", named`models/${alias}`), {
      class: "danger",
      warning: "Its requests finish, its engines stop, and its definition is forgotten.",
    }),
  };
}

export function workerAction({ worker_id: id, status }) {
  if (status === "DRAINING") return action("Undrain", id, () => admin("POST", named`workers/${id}/undrain`));
  if (status === "ACTIVE") {
    const warning = "Its models move to other hosts, and it takes no new ones until it is undrained.";
    return action("Drain", id, () => admin("POST", named`workers/${id}/drain`), { warning });
  }
  const warning = "The models that only its config file defines are removed too.";
  return action("Forget", id, () => admin("DELETE", named`workers/${id}`), { warning });
}
