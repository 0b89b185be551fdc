// Where the daemon's plan puts a model.

import { h } from "../core/dom.js";
import { reasons } from "../ui/plan.js";
import { note, warnings } from "../ui/widgets.js";

/** Only a plan without any doubt is green. */
export function placementNotes(plan) {
  const verdicts = plan.verdicts.map((each) => [`${each.worker_id} ${each.device ?? ""}`, each.reason]);
  const isClear = plan.fits && !plan.warnings.length && !plan.taken;
  return [
    plan.taken && note(`${plan.taken} Choose another alias, or edit that model.`),
    warnings(plan.warnings),
    note(plan.reason, isClear ? "good" : plan.fits ? "off" : "warn"),
    verdicts.length > 0 && h("details", {}, h("summary", {}, "Why there"), reasons(verdicts)),
  ];
}
