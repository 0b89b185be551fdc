// The dialog that adds a model, and shows beforehand where it would go.

import { admin, named } from "../core/api.js";
import { modelNamed, refresh } from "../core/pool.js";
import { toast } from "../ui/dialogs.js";
import { reportStart } from "./actions.js";
import { placementNotes } from "./plan.js";
import { SpecForm, specFields } from "./spec-form.js";

const withoutDefaults = (changes) => Object.fromEntries(Object.entries(changes).filter(([, value]) => value != null));

export async function addModel() {
  const fields = await specFields().catch((error) => toast(error.message, "bad"));
  if (!fields || document.querySelector("dialog[open]")) return;
  const form = new SpecForm(fields);
  const spec = () => withoutDefaults(form.changes());

  async function plan(signal) {
    const placement = await admin("POST", "models/plan", spec(), signal);
    form.highlight(placement);
    return placementNotes(placement);
  }

  const check = () => !spec().alias && "Name a model to see where it would go.";
  const send = (signal) => add(spec(), signal);
  form.openIn({ title: "Add a model", verb: "Add", send, check, plan, abortable: true });
}

async function add(spec, signal) {
  const { alias } = spec;
  // The daemon would accept the same spec again, and change nothing.
  if (modelNamed(alias)) throw new Error(`${alias} exists already. Choose another alias, or edit that model.`);
  try {
    const added = await admin("POST", "models/register", spec, signal);
    toast([`${alias} is added.`, ...added.warnings].join("\n"), added.warnings.length ? "warn" : "off");
    reportStart(alias);
  } catch (error) {
    if (signal.aborted) await undo(alias);
    throw error;
  }
}

/** The daemon drops a call whose caller has left, unless it was already storing the model. */
async function undo(alias) {
  await refresh();
  if (modelNamed(alias)) await admin("DELETE", named`models/${alias}`);
  toast(`${alias} was not added.`, "off");
}
