// A model's last versions, each with what it changed.

import { admin, named } from "../core/api.js";
import { h } from "../core/dom.js";
import { moment } from "../core/format.js";
import { action } from "../ui/action.js";
import { formDialog, toast } from "../ui/dialogs.js";
import { badge, table } from "../ui/widgets.js";
import { reportChange } from "./actions.js";
import { changeList, changeNotes } from "./plan.js";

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

function rollBackDialog(alias, version) {
  const post = (verb, signal) => admin("POST", named`models/${alias}/${verb}`, { version }, signal);

  async function send() {
    reportChange(await post("rollback")).catch((error) => toast(error.message, "bad"));
  }

  const plan = async (signal) => changeNotes(alias, await post("rollback-plan", signal));
  const title = `Roll back ${alias} to version ${version}`;
  formDialog({ title, verb: "Roll back", send, plan }, h("p", {}, "That version's spec takes effect again."));
}

export function historyTable({ alias, history }) {
  const rollBack = (version) =>
    action("Roll back", `${alias} to version ${version}`, () => rollBackDialog(alias, version));
  const rows = history.map((each, place) => [
    each.version,
    h("b", {}, each.version),
    [moment(each.changed_at), h("small", {}, `by ${each.changed_by}`)],
    place ? differences(history[place - 1], each) : each.version === 1 ? "It was added." : "The oldest that is kept.",
    each === history.at(-1) ? badge("in effect", "awake") : rollBack(each.version),
  ]);
  return table(["Version", "Changed", "Changes", "#Actions"], rows.reverse());
}
