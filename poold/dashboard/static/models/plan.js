// Shows what a form would do, whenever its user pauses.

import { h, patch } from "../core/dom.js";
import { whileOpen } from "../ui/dialogs.js";
import { note, warnings } from "../ui/widgets.js";

// A plan may ask the Hub about the model, so it waits for a pause in the typing.
const PAUSE_MS = 400;

export const planBox = () => h("div.stack.preview", { role: "status", "aria-label": "Plan" });

/** Only a plan without any doubt is green. */
export function placementNotes(plan) {
  const verdicts = plan.verdicts.map((each) =>
    h("li", {}, h("b", {}, each.worker_id, " ", each.device), " ", each.reason),
  );
  const isClear = plan.fits && !plan.warnings.length && !plan.taken;
  return [
    plan.taken && note(`${plan.taken} Choose another alias, or edit that model.`),
    warnings(plan.warnings),
    note(plan.reason, isClear ? "good" : plan.fits ? "off" : "warn"),
    verdicts.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, "Why there"),
        h("ul.reasons", { tabindex: 0, "aria-label": "Reasons" }, verdicts),
      ),
  ];
}

/**
 * `ask(changes, signal)` resolves to { notes, placement }. `onState` learns whether a plan for the form's present
 * values is shown. Returns the function that plans again.
 */
export function keepPlanned({ shown, form, box, ask, blank, onState = () => {} }) {
  let [placement, pause, asking] = [null, null, null];

  function cancel() {
    clearTimeout(pause);
    asking?.abort();
  }

  async function plan(changes) {
    asking = new AbortController();
    try {
      const answer = await ask(changes, asking.signal);
      placement = answer.placement;
      patch(box, answer.notes);
      form.draw(placement);
      onState(true);
    } catch (error) {
      if (error.name !== "AbortError") patch(box, note(error.message));
    }
  }

  function changed() {
    cancel();
    placement = null;
    onState(false);
    form.draw();
    try {
      const changes = form.changes();
      const why = blank(changes);
      patch(box, note(why || "Planning…", "off"));
      if (!why) pause = setTimeout(() => plan(changes), PAUSE_MS);
    } catch (error) {
      patch(box, note(error.message));
    }
  }

  shown.fields.querySelector(".sticky").prepend(box);
  shown.fields.oninput = changed;
  shown.element.addEventListener("close", cancel);
  whileOpen(shown.element, () => form.draw(placement));
  changed();
  return changed;
}
