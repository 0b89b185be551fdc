// The buttons that change a model. Each waits for what it asked for, and then says what really happened.

import { admin, named } from "../core/api.js";
import { modelNamed, until } from "../core/pool.js";
import { action, whyFixed } from "../ui/action.js";
import { report, toast } from "../ui/dialogs.js";
import { replicasOf, servingOf, stateOfModel } from "../ui/levels.js";

const DEPTHS = { awake: 0, waking: 0, paused: 1, sleep1: 1, sleep2: 2, unloaded: 3 };
const LEVELS = ["awake", "asleep at level 1", "asleep at level 2", "unloaded"];

/** @param {Instance[]} instances */
const depthsOf = (instances) => instances.flatMap((each) => DEPTHS[each.activity] ?? []);

/**
 * Says how a model's start ends. `isNew` tells whether an instance is one that the start was about.
 * @type {(alias: string, isNew?: (instance: Instance) => boolean) => Promise<void>}
 */
export async function reportStart(alias, isNew = () => true) {
  const [text, tone] = await until(() => outcomeOfStart(alias, isNew));
  toast(text, tone);
}

function outcomeOfStart(alias, isNew) {
  const model = modelNamed(alias);
  if (!model) return [`${alias} has been deleted.`, "warn"];
  const [replicas, { word, tone }] = [replicasOf(model), stateOfModel(model)];
  const isRising = (each) => ["starting", "waking"].includes(each.activity) && tone !== "bad";
  if (model.status === "STARTING" || replicas.some(isRising)) return null;
  const state = word.includes(" of ") ? `has ${word}` : tone === "asleep" ? "is asleep" : `is ${word.toLowerCase()}`;
  if (model.error && model.status === "RUNNING" && replicas.some((each) => each.is_outdated))
    return [`${alias} gets no new engine, so its old one serves on. ${model.error}`, "bad"];
  if (model.error)
    return [`${alias} ${word === "Failed" ? "has failed" : state}. ${model.error}`, tone === "bad" ? "bad" : "warn"];
  if (model.status === "RUNNING" && tone !== "bad" && !replicas.every(isNew)) return null;
  return [`${alias} ${state}.`, tone === "bad" || model.status === "STOPPED" ? "warn" : "good"];
}

/**
 * Says how the replacement of a model's engines ends, which may be in a rollback.
 * @type {(saved: { alias: string, version: number }) => Promise<void>}
 */
export async function reportChange({ alias, version }) {
  const isOver = () => modelNamed(alias)?.version !== version || outcomeOfStart(alias, (each) => !each.is_outdated);
  await until(isOver);
  const latest = modelNamed(alias) && (await admin("GET", named`models/${alias}`));
  if (latest?.rolled_back && latest.version !== version) toast(latest.rolled_back, "bad");
  else await reportStart(alias, (each) => !each.is_outdated);
}

/** @type {(model: ModelSummary) => Record<string, Content>} */
export function modelActions(model) {
  const { alias, status } = model;
  const post = (verb, body) => admin("POST", named`models/${alias}/${verb}`, body);
  const operate = (label, run, props) => action(label, alias, run, { needs: "operator", ...props });
  const depths = depthsOf(servingOf(model));
  const unmanaged = !model.is_managed && `${alias} was started on a worker directly. Use that worker's routes.`;
  const idle =
    !depths.length && `${alias} is ${stateOfModel(model).word.toLowerCase()}, so it has no engine to sleep or wake.`;

  function sleep(label, level) {
    async function run() {
      const reply = await post("sleep", { level });
      toast(reply.message, reply.level === level ? "good" : "warn");
    }
    const lightest = Math.min(...depths);
    const blocked =
      (model.is_remote && `${alias} is a remote service, which poold cannot put to sleep.`) ||
      (model.always_on && `${alias} is always on. Edit it to let it sleep.`) ||
      idle ||
      (lightest >= level && `${alias} is ${LEVELS[lightest]} already.`);
    return operate(label, run, { blocked });
  }

  async function load() {
    await admin("POST", "models/load", { model_id: alias });
    await reportStart(alias);
  }

  async function restart() {
    await post("restart");
    await reportStart(alias, (each) => !each.is_outdated);
  }

  async function stop() {
    await post("stop");
    await until(() => modelNamed(alias)?.status !== "STOPPED" || !modelNamed(alias).instances.length);
    if (modelNamed(alias)?.status === "STOPPED") toast(`${alias} has stopped, and stays so until it is loaded.`);
  }

  async function remove() {
    const reply = await admin("DELETE", named`models/${alias}`);
    if (location.hash.startsWith("#models/")) location.hash = "overview";
    report(reply.message, reply.warnings);
  }

  const isFine = status === "STARTING" || (status === "RUNNING" && !model.error);
  const stopped = status === "STOPPED" && `${alias} is stopped.`;
  return {
    load: operate("Load", load, { blocked: unmanaged || (isFine && `${alias} is loaded already.`) }),
    wake: operate("Wake", async () => report((await post("wake")).message), {
      blocked: idle || (Math.max(...depthsOf(replicasOf(model))) === 0 && `${alias} is awake already.`),
    }),
    sleep: sleep("Sleep", 1),
    level2: sleep("Sleep 2", 2),
    unload: sleep("Unload", 3),
    restart: operate("Restart", restart, {
      blocked: unmanaged || stopped || (!model.instances.length && `${alias} has no engine to restart.`),
      warning: "Its engines are replaced one at a time.",
    }),
    stop: operate("Stop", stop, { blocked: unmanaged || stopped, warning: "It refuses requests until loaded." }),
    remove: action("Delete", alias, remove, {
      class: "danger",
      blocked: unmanaged || whyFixed(alias, model.files),
      warning: "Its requests finish, its engines stop, and its definition is forgotten.",
    }),
  };
}
