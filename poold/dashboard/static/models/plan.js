// What the daemon's plan changes in a model, and where it puts it.

import { h } from "../core/dom.js";
import { plural, shownValue } from "../core/format.js";
import { modelNamed } from "../core/pool.js";
import { reasons } from "../ui/plan.js";
import { badge, note, warnings } from "../ui/widgets.js";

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

/** For an edit, a rollback or a canary. */
export function changeNotes(alias, { changes, replaced, removed = [], plan }) {
  const isSpare = (id) => modelNamed(alias)?.instances.some((each) => each.id === id && each.is_spare);
  const counted = (ids) => plural(ids.length, ids.every(isSpare) ? "spare" : "instance");
  const [restarting, stopping] = [replaced, removed].map(counted);
  const hasNews = plan.worker_id || !plan.fits || plan.warnings.length > 0;
  return [
    changeList(changes),
    replaced.length > 0 && note(`${restarting} will restart${replaced.length > 1 ? ", one at a time" : ""}.`, "warn"),
    removed.length > 0 && note(`${stopping} will stop.`, "warn"),
    !replaced.length && plan.fits && note("Nothing will restart.", "off"),
    hasNews && placementNotes(plan),
  ];
}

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
