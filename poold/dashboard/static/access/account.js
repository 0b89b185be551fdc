// A person's own page: their keys, their usage and what is left, their models, and the settings for their client.

import { named, own, withQuery } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { cost, day, facts, number, sum } from "../core/format.js";
import { me } from "../core/roles.js";
import { action } from "../ui/action.js";
import { codeBlock, formDialog, report } from "../ui/dialogs.js";
import { button, card, choice, empty, field, loaded, note, Pager, searchBox, table } from "../ui/widgets.js";
import { budgetLeft, refusal } from "./budgets.js";
import { reveal } from "./key-form.js";

const CLIENTS = {
  "OpenAI's libraries": "openai",
  "Claude Code": "claude-code",
  Codex: "codex",
  opencode: "opencode",
  Continue: "continue",
  "Open WebUI": "open-webui",
};

export function accountPage() {
  const [client, search, pager] = [choice("Client", CLIENTS), searchBox("Filter models"), new Pager(20, "models")];
  const [keys, usage, models] = ["me/keys", "usage", "models"].map(
    (path) => new Feed(() => own("GET", path), { everyS: 5 }),
  );
  const settings = new Feed(settingsFor, { subject: () => client.value, everyS: 30 });
  const parts = new Map([
    [h("div"), () => loaded(keys, keyTable)],
    [h("div.stack"), () => loaded(settings, settingsBlock)],
    [h("div.stack"), () => loaded(usage, usageTables)],
    [h("div.stack"), () => loaded(models, modelTable)],
  ]);

  function modelTable({ data }) {
    const found = data.filter((each) => each.id.toLowerCase().includes(search.value.trim().toLowerCase()));
    const row = ({ id, description, capabilities, max_model_len: context, state }) => [
      id,
      [h("a", { href: named`#chat/${id}` }, id), description && h("small", {}, description)],
      capabilities.join(", "),
      context && number(context),
      state,
    ];
    if (!found.length) return empty(data.length ? "No model matches." : "There is no model that you may use.");
    return [table(["Name", "Can do", "#Context", "State"], pager.of(found).map(row)), pager.more(found.length)];
  }

  const [keyList, settingsBox, usageBox, modelList] = parts.keys();
  const element = h(
    "div.stack",
    {},
    h("p", {}, facts(`Signed in as ${me.name}`, me.role, me.team && `team ${me.team}`)),
    card("Your keys", button("New key", newKeyDialog, { class: "primary" }), keyList),
    card("Connect a client", client, settingsBox),
    card("Your usage", [], usageBox),
    card("Your models", search, modelList),
  );
  return { element, update: () => parts.forEach((draw, box) => void patch(box, draw())) };
}

/** That no model suits a client is an answer, and no outage. */
const settingsFor = (client) =>
  own("GET", withQuery("me/settings", { client })).catch((error) => {
    if (error.status !== 404) throw error;
    return { notes: [error.message] };
  });

const settingsBlock = ({ settings, notes }) => [
  settings && codeBlock(settings),
  notes.map((each) => h("small", {}, each)),
];

function keyTable({ keys, refusals = {} }) {
  function row({ name, hint, created_at: made, expires_at: expiry }) {
    const revoke = async () => report((await own("DELETE", named`me/keys/${name}`)).message);
    const warning = "Clients that use it are refused from now on.";
    return [
      name,
      [h("b", {}, name), refusal(refusals[name]), h("small.code", {}, `…${hint}`)],
      day(made),
      expiry == null ? "never" : day(expiry),
      action("Revoke", name, revoke, { warning, needs: "member" }),
    ];
  }
  const none = "You have no keys. Make one for each program that calls the pool. They all share your allowance.";
  return keys.length ? table(["Name", "Made", "Expires", "#Actions"], keys.map(row)) : empty(none);
}

function usageTables({ budgets, usage }) {
  const whose = (each) => (each.scope === "team" ? `The team ${each.name}` : "You");
  const left = budgets.map((each) => [each.scope, whose(each), budgetLeft(each)]);
  const rows = [...Map.groupBy(usage ?? [], (each) => `${each.key} ${each.model}`)].map(([id, own]) => [
    id,
    own[0].key,
    own[0].model,
    ...["requests", "prompt_tokens", "completion_tokens"].map((count) => number(sum(own, (each) => each[count]))),
    cost(sum(own, (each) => each.cost)),
  ]);
  const headings = ["Key", "Model", "#Requests", "#Prompt tokens", "#Completion tokens", "#Cost"];
  return [
    left.length > 0 && table(["Budget", "Left"], left),
    !usage && note("The manager cannot be reached, so the usage is not shown.", "warn"),
    usage && (rows.length ? table(headings, rows) : empty("You have made no requests this week or this month.")),
  ];
}

function newKeyDialog() {
  const name = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const expires = h("input", { type: "date" });

  async function send() {
    const made = await own("POST", "me/keys", { name: name.value.trim(), expires_at: expires.value || null });
    return () => reveal(made);
  }

  const fields = [field("Name", name, "Such as laptop."), field("Expires (00:00 UTC)", expires)];
  formDialog({ title: "New API key", verb: "Create", send }, h("div.fields", {}, fields));
}
