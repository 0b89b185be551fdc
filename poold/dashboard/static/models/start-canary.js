// The dialog that tries a change of a model on some of its sessions.

import { admin, named, read } from "../core/api.js";
import { h } from "../core/dom.js";
import { report } from "../ui/dialogs.js";
import { field, tick } from "../ui/widgets.js";
import { basisOf } from "./edit.js";
import { changeNotes } from "./plan.js";
import { SpecForm, specFields, specOfView } from "./spec-form.js";

/** @param {string} alias */
export async function startCanary(alias) {
  canaryDialog(...(await Promise.all([specFields(), read(named`models/${alias}`)])));
}

function canaryDialog(fields, view) {
  const { alias, version } = view;
  const form = new SpecForm(fields, specOfView(view));
  const percent = h("input", { type: "number", min: 0, max: 100, step: "any", value: 5, required: true });
  const mirror = h("input", { type: "checkbox" });

  const post = (verb, signal) => {
    const asked = { changes: { ...form.changes(), version }, percent: percent.valueAsNumber, mirror: mirror.checked };
    return admin("POST", named`models/${alias}/${verb}`, asked, signal);
  };

  async function plan(signal) {
    const reply = await post("canary-plan", signal);
    form.highlight(reply.plan);
    return changeNotes(alias, reply);
  }

  async function send() {
    const canary = await post("canary");
    report(`${alias} has a canary.`, canary.warnings);
  }

  form.openIn(
    {
      title: `Start a canary of ${alias}`,
      verb: "Start",
      send,
      plan,
      check: () => !Object.keys(form.changes()).length && "Change the fields in which the canary differs.",
      basis: basisOf(view, (latest) => canaryDialog(fields, latest)),
    },
    h(
      "div.fields",
      {},
      field("Percent of the sessions", percent),
      h("div.field", {}, tick("Mirror", mirror), h("small", {}, "It gets copies, and no client sees its answers.")),
    ),
  );
}
