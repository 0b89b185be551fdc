// The dialog that changes a model. It saves only onto the version that was read.

import { admin, named, nullIfGone, read } from "../core/api.js";
import { report, toast } from "../ui/dialogs.js";
import { reportChange } from "./actions.js";
import { changeNotes } from "./plan.js";
import { SpecForm, specFields, specOfView } from "./spec-form.js";

/**
 * Sends changes to a model, and reports how they end.
 * @type {(alias: string, changes: object) => Promise<void>}
 */
export async function change(alias, changes) {
  const saved = await admin("PATCH", named`models/${alias}`, changes);
  const restarts =
    saved.instances.some((each) => each.launch_hash !== saved.wanted_launch_hash) || saved.misplaced.length;
  if (!restarts) return report(`${alias} is changed.`, saved.warnings);
  toast([`${alias} is changed, and its engines are being brought up to date.`, ...saved.warnings].join("\n"), "off");
  reportChange(saved).catch((error) => toast(error.message, "bad"));
}

/** @param {string} alias */
export async function editModel(alias) {
  editDialog(...(await Promise.all([specFields(), read(named`models/${alias}`)])));
}

function editDialog(fields, view) {
  const { alias, version } = view;
  const form = new SpecForm(fields, specOfView(view));
  const changes = () => ({ ...form.changes(), version });

  async function plan(signal) {
    const reply = await admin("POST", named`models/${alias}/plan`, changes(), signal);
    form.highlight(reply.plan);
    return changeNotes(alias, reply);
  }

  form.openIn({
    title: `Edit ${alias}`,
    verb: "Save",
    send: () => change(alias, changes()),
    check: () => !Object.keys(form.changes()).length && "Change a field to see what that would do.",
    plan,
    basis: basisOf(view, (latest) => editDialog(fields, latest)),
  });
}

/** @type {(view: { alias: string, version: number }, reopen: (latest: any) => void) => import("../ui/rival.js").Basis} */
export function basisOf({ alias, version }, reopen) {
  return { name: alias, version, read: () => read(named`models/${alias}`).catch(nullIfGone), reopen };
}
