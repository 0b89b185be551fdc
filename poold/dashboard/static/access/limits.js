// The limits that keys and teams have in common: in words, and the fields that set them.

import { h } from "../core/dom.js";
import { facts, plural } from "../core/format.js";
import { field, tick } from "../ui/widgets.js";
import { amountIn, amountInput, budgetFields } from "./budgets.js";

export const listIn = (input) => input.value.split(/[\s,]+/).filter(Boolean);

/**
 * A name that becomes a part of a path, which would lead elsewhere if it were empty or only dots.
 * @param {HTMLInputElement} input
 */
export function nameIn(input) {
  const name = input.value.trim();
  if (/^\.*$/.test(name)) throw new Error(name ? "A name needs more than dots." : "The name is empty.");
  return name;
}

export const limitsOf = ({ rpm, tpm, local_only: isLocal }) =>
  facts(
    rpm && `${plural(rpm, "request")} a minute`,
    tpm && `${plural(tpm, "token")} a minute`,
    isLocal && "local only",
  );

export function limitFields(holder) {
  const allowsNone = holder?.models?.length === 0;
  const placeholder = allowsNone ? "none" : "all";
  const models = h("input", { placeholder, spellcheck: "false", value: holder?.models?.join(", ") });
  const [rpm, tpm] = [holder?.rpm, holder?.tpm].map((value) => amountInput(value, "no limit", { min: 1 }));
  const local = h("input", { type: "checkbox" });
  local.checked = holder?.local_only ?? false;
  const budget = budgetFields(holder?.budget);
  return {
    models: field("Models", models, "Separate them by commas."),
    rates: [field("Requests a minute", rpm), field("Tokens a minute", tpm)],
    rest: [budget.element, tick("Local only: never send its requests to a remote service", local)],
    read: () => ({
      models: listIn(models).length || allowsNone ? listIn(models) : null,
      rpm: amountIn(rpm),
      tpm: amountIn(tpm),
      budget: budget.read(),
      local_only: local.checked,
    }),
  };
}
