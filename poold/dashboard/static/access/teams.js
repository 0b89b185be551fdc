// Lists, makes, edits and deletes teams.

import { admin, named } from "../core/api.js";
import { h } from "../core/dom.js";
import { facts, plural, some } from "../core/format.js";
import { action, filesIn, whyFixed } from "../ui/action.js";
import { formDialog, report } from "../ui/dialogs.js";
import { entryOf } from "../ui/rival.js";
import { empty, field, table, warnings } from "../ui/widgets.js";
import { budgetLeft } from "./budgets.js";
import { limitFields, limitsOf, nameIn } from "./limits.js";

function row(team) {
  const { name, keys } = team;
  const fixed = whyFixed(name, filesIn(team.sources));
  const remove = async () => report((await admin("DELETE", named`teams/${name}`)).message);
  const buttons = [
    action("Edit", `team ${name}`, () => teamDialog(team), { blocked: fixed }),
    action("Delete", `team ${name}`, remove, {
      blocked: fixed || (keys.length > 0 && `${name} has ${plural(keys.length, "key")}. Move or revoke each first.`),
      warning: "Its usage stays.",
    }),
  ];
  const origin = fixed && h("small", {}, `from ${filesIn(team.sources).join(" and ")}`);
  return [
    name,
    [h("b", {}, name), origin],
    some(keys) || "none",
    facts(team.models && (some(team.models) || "no models"), limitsOf(team)) || "none",
    budgetLeft(team.spending),
    h("div.row.tight", {}, buttons),
  ];
}

export const teamTable = ({ teams }) => [
  warnings(teams.flatMap((each) => each.warnings)),
  teams.length
    ? table(["Team", "Keys", "Limits", "Budget", "#Actions"], teams.map(row))
    : empty("There are no teams. A team's keys share its limits and its budget."),
];

/** Without a `team`, it makes one. */
export function teamDialog(team) {
  const name = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const limits = limitFields(team);

  async function send() {
    const wanted = team?.name ?? nameIn(name);
    const saved = await admin("PUT", named`teams/${wanted}`, { ...limits.read(), version: team?.version ?? 0 });
    report(`The team ${wanted} is saved.`, saved.warnings);
  }

  const [title, verb] = team ? [`Edit team ${team.name}`, "Save"] : ["New team", "Create"];
  formDialog(
    { title, verb, send, basis: entryOf("teams", team, teamDialog) },
    h("div.fields", {}, !team && field("Name", name), limits.models),
    h("div.fields.short", {}, limits.rates),
    limits.rest,
  );
}
