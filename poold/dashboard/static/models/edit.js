// The dialog that changes a model. It saves only what its plan has shown, and only onto the version that was read.

import { admin, named } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { plural, shownValue } from "../core/format.js";
import { modelNamed } from "../core/pool.js";
import { formDialog, report, toast, whileOpen } from "../ui/dialogs.js";
import { badge, button, note } from "../ui/widgets.js";
import { reportChange } from "./actions.js";
import { keepPlanned, placementNotes, planBox } from "./plan.js";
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

export async function editModel(alias) {
  const read = () => admin("GET", named`models/${alias}`);
  let [fields, base] = await Promise.all([specFields(), read()]);
  const form = new SpecForm(fields, specOfView(base));
  const send = () => change(alias, { ...form.changes(), version: base.version });
  const shown = formDialog({ title: `Edit ${alias}`, verb: "Save", send }, form.element);
  const conflict = h("div", { role: "alert" });

  async function ask(changes, signal) {
    const reply = await admin("POST", named`models/${alias}/plan`, { ...changes, version: base.version }, signal);
    const { replaced, plan } = reply;
    const effect = replaced.length
      ? note(`${plural(replaced.length, "instance")} will restart, one at a time.`, "warn")
      : note("Nothing will restart.", "off");
    const movesOrDoubts = replaced.length > 0 || !plan.fits || plan.warnings.length > 0;
    return { placement: plan, notes: [changeList(reply.changes), effect, movesOrDoubts && placementNotes(plan)] };
  }

  const planAgain = keepPlanned({
    shown,
    form,
    box: planBox(),
    ask,
    blank: (changes) => !Object.keys(changes).length && "Change a field to see what that would do.",
    onState: (isPlanned) => shown.submit.setAttribute("aria-disabled", !isPlanned),
  });

  async function takeNewer() {
    base = await read();
    form.rebase(specOfView(base));
    shown.submit.focus();
    drawConflict();
    planAgain();
  }

  function drawConflict() {
    const version = modelNamed(alias)?.version;
    const take = button("Take their changes, and keep mine", () =>
      takeNewer().catch(({ message }) => toast(message, "bad")),
    );
    const changed = [`Someone else has changed ${alias} meanwhile: it is at version ${version}. `, take];
    patch(conflict, !version ? note(`${alias} has been deleted.`) : version > base.version && note(changed, "warn"));
  }

  shown.fields.querySelector(".sticky").prepend(conflict);
  whileOpen(shown.element, drawConflict);
}
