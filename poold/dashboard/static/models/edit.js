// The dialog that changes a model. It saves only onto the version that was read.

import { admin, named, nullIfGone, read } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural, shownValue } from "../core/format.js";
import { modelNamed } from "../core/pool.js";
import { report, toast } from "../ui/dialogs.js";
import { badge, note } from "../ui/widgets.js";
import { reportChange } from "./actions.js";
import { placementNotes } from "./plan.js";
import { SpecForm, specFields, specOfView } from "./spec-form.js";

export const changeList = (changes) =>
  h(
    "ul.changes",
    {},
    changes.map(({ field, old, new: fresh, restarts }) =>
      h(
        "li",
        {},
        h("code", {}, field),
        shownValue(old) === shownValue(fresh) ? " has a new secret " : ` ${shownValue(old)} → ${shownValue(fresh)} `,
        restarts && badge("restarts", "warn"),
      ),
    ),
  );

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
    const { replaced, removed = [], plan } = reply;
    const isSpare = (id) => modelNamed(alias)?.instances.some((each) => each.id === id && each.is_spare);
    const counted = (ids) => plural(ids.length, ids.every(isSpare) ? "spare" : "instance");
    const [restarting, stopping] = [replaced, removed].map(counted);
    const hasNews = plan.worker_id || !plan.fits || plan.warnings.length > 0;
    form.highlight(plan);
    return [
      changeList(reply.changes),
      replaced.length > 0 && note(`${restarting} will restart${replaced.length > 1 ? ", one at a time" : ""}.`, "warn"),
      removed.length > 0 && note(`${stopping} will stop.`, "warn"),
      !replaced.length && plan.fits && note("Nothing will restart.", "off"),
      hasNews && placementNotes(plan),
    ];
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
