// Splits: names whose requests are shared among weighted models.

import { nameIn } from "../access/limits.js";
import { admin, named, read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { number, plural, sum } from "../core/format.js";
import { modelNamed, pool } from "../core/pool.js";
import { action, whyFixed } from "../ui/action.js";
import { formDialog, report } from "../ui/dialogs.js";
import { ladder, stateOfModel } from "../ui/levels.js";
import { entryOf } from "../ui/rival.js";
import { button, card, empty, field, loaded, meter, modelLink, setOptions, table, warnings } from "../ui/widgets.js";

export function splitsPage() {
  const body = h("div.stack");
  const feed = new Feed(() => read("splits"), { everyS: 3 });
  // From a whole hour on, so that the totals alone answer it.
  const since = () => 3600 * (Math.floor(pool.now / 3600) - 24);
  const served = new Feed(() => read("report", { since: since(), advice: false }), {
    everyS: 5,
    subject: () => (feed.data?.splits.length ? true : null),
  });

  function draw({ splits, files = {}, warnings: doubts }) {
    const origins = new Map(Object.entries(files));
    const rows = splits.map((split) => row(split, origins.get(split.name) ?? [], served.data?.splits));
    const none = "There are no splits. A split shares one name's requests among models, as for a canary.";
    return [
      h("div.stack", {}, warnings(doubts)),
      rows.length ? table(["Name", "Models", "#Actions"], rows) : empty(none),
    ];
  }

  const add = button("New split", () => splitDialog(), {
    class: "primary",
    needs: "admin",
  });
  return { element: card("Splits", add, body), update: () => patch(body, loaded(feed, draw)) };
}

/** A target's state, and what it has really got of the split's requests. `served` may still be loading. */
function outcome({ name, targets }, alias, served) {
  const model = modelNamed(alias) ?? pool.models.find((each) => each.other_names.includes(alias));
  const ofSplit = served?.filter((each) => each.split === name) ?? [];
  // A request for one of a model's aliases is counted under the model.
  const under = (counted) => ofSplit.find((each) => each.model === counted);
  const { requests = 0, failed = 0 } = under(alias) ?? (model && !(model.alias in targets) && under(model.alias)) ?? {};
  const share = requests ? ` (${number((100 * requests) / sum(ofSplit, (each) => each.requests), 1)}%)` : "";
  return h(
    "p.row",
    {},
    model ? ladder(stateOfModel(model)) : h("span.muted", {}, "No such model"),
    served && h("small", {}, `${plural(requests, "request")}${share} in the last day, ${number(failed)} failed`),
  );
}

function row(split, files, served) {
  const { name, targets } = split;
  const all = sum(Object.values(targets), (weight) => weight);
  const target = ([alias, weight]) => {
    const percent = `${number((100 * weight) / all, 1)}%`;
    const shown = modelNamed(alias) ? modelLink(alias) : h("span", {}, alias);
    const bar = meter(percent, [[weight / all, "awake"]]);
    const typed = h("div.target", {}, shown, bar, h("span.number", {}, percent));
    return h("div", { key: alias }, typed, outcome(split, alias, served));
  };
  const [blocked, remove] = [
    whyFixed(name, files),
    async () => report((await admin("DELETE", named`splits/${name}`)).message),
  ];
  return [
    name,
    [h("b", {}, name), blocked && h("small", {}, `from ${files.join(" and ")}`)],
    h("div", {}, Object.entries(targets).map(target)),
    h(
      "div.row.tight",
      {},
      action("Edit", name, () => splitDialog(split), { blocked }),
      action("Delete", name, remove, { blocked, warning: "Requests for this name are refused from now on." }),
    ),
  ];
}

/** Without a `split`, it makes one. */
function splitDialog(split) {
  const name = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const [list, targets] = [h("div.stack"), []];

  function addTarget(alias = "", weight = 1) {
    const [model, amount] = [
      h("select"),
      h("input", { type: "number", min: 0, step: "any", required: true, value: weight }),
    ];
    const names = pool.models.flatMap((each) => [each.alias, ...each.other_names]);
    setOptions(model, [...new Set(["", ...names, alias])], alias, "none");
    const place = targets.push({ model, amount });
    list.append(h("div.fields.short", {}, field(`Model ${place}`, model), field(`Weight ${place}`, amount)));
    return model;
  }

  async function send() {
    const wanted = split?.name ?? nameIn(name);
    /** @type {[string, number][]} */
    const weights = targets
      .filter(({ model }) => model.value)
      .map(({ model, amount }) => [model.value, amount.valueAsNumber]);
    if (new Map(weights).size < weights.length) throw new Error("A model is listed twice. Give it one weight.");
    await admin("PUT", named`splits/${wanted}`, {
      version: 0,
      ...split,
      name: wanted,
      targets: Object.fromEntries(weights),
    });
    report(`The split ${wanted} is saved.`);
  }

  for (const target of split ? Object.entries(split.targets) : [[], []]) addTarget(...target);
  const more = button("Add a model", () => addTarget().focus());
  const [title, verb] = split ? [`Edit split ${split.name}`, "Save"] : ["New split", "Create"];
  formDialog(
    { title, verb, send, basis: entryOf("splits", split, splitDialog) },
    !split && field("Name", name, "Clients send it as the model."),
    list,
    h("div", {}, more),
  );
}
