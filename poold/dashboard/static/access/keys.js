// API keys and teams, with what is left of their budgets.

import { admin, named, read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { day, facts, matcher, some } from "../core/format.js";
import { pool } from "../core/pool.js";
import { action, whyFixed } from "../ui/action.js";
import { report } from "../ui/dialogs.js";
import { badge, button, card, empty, loaded, Pager, searchBox, table, warnings } from "../ui/widgets.js";
import { budgetsLeft, refusal } from "./budgets.js";
import { keyDialog, rotationDialog } from "./key-form.js";
import { limitsOf } from "./limits.js";
import { teamDialog, teamTable } from "./teams.js";

const HEADINGS = ["Name", "Team", "Models", "Limits", "Budget", "Expires", "#Actions"];
// A large pool is asked less often, so that this page stays cheap for the daemon.
const KEYS_A_SECOND = 500;
const NONE =
  "No keys have been made. Once one has, every client needs a key, even if all are revoked, until an admin runs: poold keys open";

/** A team's list holds beside the key's own. */
function modelsOf(key, team) {
  const own = key.models ? some(key.models) || "none" : "all";
  return team?.models ? [key.models && own, h("small", {}, `the team's: ${some(team.models) || "none"}`)] : own;
}

export function keysPage() {
  const [keyList, teamList, search] = [h("div.stack"), h("div.stack"), searchBox("Filter keys")];
  const everyS = () => 3 + (keys.data?.keys.length ?? 0) / KEYS_A_SECOND;
  const [keys, teams] = ["keys", "teams"].map((path) => new Feed(() => read(path), { everyS }));
  const pager = new Pager(50, "keys");
  const teamNames = () => teams.data?.teams.map((each) => each.name) ?? [];

  function row(key, spending, why) {
    const team = teams.data?.teams.find((each) => each.name === key.team);
    const { name, expires_at: expiry } = key;
    const revoke = async () => report((await admin("DELETE", named`keys/${name}`)).message);
    const blocked = whyFixed(name, key.sources ?? []);
    const limits = facts(
      limitsOf(key),
      key.priority && `priority ${key.priority}`,
      key.networks.length > 0 && `needs no key from ${some(key.networks)}`,
    );
    return [
      name,
      [
        h("b", {}, name),
        refusal(why),
        h("small.code", {}, facts(key.hint && `…${key.hint}`, key.role !== "client" && key.role)),
      ],
      key.team ?? "none",
      modelsOf(key, team),
      team && limitsOf(team) ? [limits, h("small", {}, `the team's: ${limitsOf(team)}`)] : limits || "none",
      budgetsLeft(spending, team?.spending),
      expiry == null ? "never" : expiry < pool.now ? badge("expired", "bad") : day(expiry),
      h(
        "div.row.tight",
        {},
        action("Edit", name, () => keyDialog(teamNames(), key), { blocked, needs: "keys" }),
        action("Rotate", name, () => rotationDialog(key), { blocked }),
        action("Revoke", name, revoke, {
          blocked,
          needs: "keys",
          warning: "Clients that use it are refused from now on.",
        }),
      ),
    ];
  }

  function keyTable(reply) {
    const spending = new Map(reply.spending?.map((each) => [each.name, each]));
    const [refusals, matches] = [new Map(Object.entries(reply.refusals ?? {})), matcher(search.value)];
    const found = reply.keys.filter((key) =>
      matches(facts(key.name, key.team, key.hint, key.role, refusals.has(key.name) && "refused")),
    );
    const rows = pager.of(found).map((key) => row(key, spending.get(key.name), refusals.get(key.name)));
    return [
      h("div.stack", {}, warnings(reply.warnings)),
      rows.length ? table(HEADINGS, rows) : empty(reply.keys.length ? "No key matches." : NONE),
      pager.more(found.length),
    ];
  }

  function update() {
    patch(keyList, loaded(keys, keyTable));
    patch(teamList, loaded(teams, teamTable));
  }

  const newKey = button("New key", () => keyDialog(teamNames()), { class: "primary", needs: "keys" });
  const newTeam = button("New team", () => teamDialog(), { needs: "admin" });
  return {
    element: h("div.stack", {}, card("API keys", [search, newKey], keyList), card("Teams", newTeam, teamList)),
    update,
  };
}
