// A model's last versions, each with what it changed.

import { admin, named } from "../core/api.js";
import { h } from "../core/dom.js";
import { moment } from "../core/format.js";
import { action } from "../ui/action.js";
import { badge, table } from "../ui/widgets.js";
import { reportChange } from "./actions.js";
import { changeList } from "./edit.js";

function differences(older, { spec, commit }) {
  const [before, after] = [
    { ...older.spec, commit: older.commit },
    { ...spec, commit },
  ];
  const differs = (name) => JSON.stringify(before[name]) !== JSON.stringify(after[name]);
  const changes = Object.keys(after).filter(differs);
  if (!changes.length) return "Only a secret or the commit changed.";
  return changeList(changes.map((field) => ({ field, old: before[field], new: after[field] })));
}

export function historyTable({ alias, history }) {
  const rollBack = (version) =>
    action("Roll back", `${alias} to version ${version}`, async () => reportChange(await goBack(version)), {
      warning: "That version's spec takes effect again. If it starts engines differently, they are replaced.",
    });
  const goBack = (version) => admin("POST", named`models/${alias}/rollback`, { version });
  const rows = history.map((each, place) => [
    each.version,
    h("b", {}, each.version),
    [moment(each.changed_at), h("small", {}, `by ${each.changed_by}`)],
    place ? differences(history[place - 1], each) : each.version === 1 ? "It was added." : "The oldest that is kept.",
    each === history.at(-1) ? badge("in effect", "awake") : rollBack(each.version),
  ]);
  return table(["Version", "Changed", "Changes", "#Actions"], rows.reverse());
}
