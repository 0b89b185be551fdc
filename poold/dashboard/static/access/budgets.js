// A budget: what is left of it, and the fields that set it.

import { h } from "../core/dom.js";
import { cost, day, facts, number } from "../core/format.js";
import { badge, choice, field, meter } from "../ui/widgets.js";

const LOW_SHARE = 0.8;

/**
 * For a key or a person whose requests are all refused.
 * @param {Reason} why
 */
export const refusal = (why) => why && [" ", badge("refused", "bad"), h("small", {}, why)];

/** Each of the budgets that a key or a person draws on, which may be their own and their team's. */
export function budgetsLeft(own, team) {
  return team ? [own && budgetLeft(own), budgetLeft(team, `the team's`)] : budgetLeft(own);
}

export function budgetLeft(spending, whose = "") {
  if (!spending) return "no budget";
  const { budget, renews_at: renewal } = spending;
  const part = (limit, left, text) => {
    const spent = limit ? 1 - left / limit : 1;
    const tone = spent >= 1 ? "bad" : spent >= LOW_SHARE ? "warn" : "awake";
    return limit != null && [h("div", {}, text(left, limit)), meter(`${number(100 * spent)}% spent`, [[spent, tone]])];
  };
  return h(
    "div.budget",
    {},
    part(budget.tokens, spending.tokens_left, (left, all) => `Tokens: ${number(left ?? 0)} of ${number(all)} left`),
    part(budget.cost, spending.cost_left, (left, all) => `Cost: ${cost(left ?? 0)} of ${cost(all)} left`),
    h("small", {}, facts(whose, renewal ? [`each ${budget.period}`, `renews on ${day(renewal)}`] : "in total")),
  );
}

export const amountInput = (value, placeholder, props = {}) =>
  h("input", { type: "number", min: 0, value, placeholder, ...props });

export const amountIn = (input) => (input.value === "" ? null : input.valueAsNumber);

export function budgetFields(budget) {
  const [tokens, price] = [
    amountInput(budget?.tokens, "no limit"),
    amountInput(budget?.cost, "no limit", { step: "any" }),
  ];
  const period = choice("Budget period", { month: "month", week: "week", day: "day", total: "total" });
  period.value = budget?.period ?? "month";
  const fields = [field("Budget in tokens", tokens), field("Budget in cost", price), field("Budget period", period)];
  return {
    element: h("div.fields.short", {}, fields),
    read: () =>
      tokens.value || price.value ? { tokens: amountIn(tokens), cost: amountIn(price), period: period.value } : null,
  };
}
