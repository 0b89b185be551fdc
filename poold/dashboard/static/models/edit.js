// The dialog that changes a model. It saves only onto the version that was read.

import { admin, named, nullIfGone, read } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural, shownValue } from "../core/format.js";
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

/** Sends changes to a model, and reports how they end. */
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
    const { replaced, plan } = reply;
    const effect = replaced.length
      ? note(`${plural(replaced.length, "instance")} will restart, one at a time.`, "warn")
      : note("Nothing will restart.", "off");
    const movesOrDoubts = replaced.length > 0 || !plan.fits || plan.warnings.length > 0;
    form.highlight(plan);
    return [changeList(reply.changes), effect, movesOrDoubts && placementNotes(plan)];
  }

  form.openIn({
    title: `Edit ${alias}`,
    verb: "Save",
    send: () => change(alias, changes()),
    check: () => !Object.keys(form.changes()).length && "Change a field to see what that would do.",
    plan,
    basis: {
      name: alias,
      version,
      read: () => read(named`models/${alias}`).catch(nullIfGone),
      reopen: (latest) => editDialog(fields, latest),
    },
  });
}
