// Those who have signed in.

import { admin, named, read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { day, matcher, number } from "../core/format.js";
import { pool } from "../core/pool.js";
import { action } from "../ui/action.js";
import { report } from "../ui/dialogs.js";
import { badge, card, empty, loaded, Pager, searchBox, table, warnings } from "../ui/widgets.js";
import { budgetLeft, refusal } from "./budgets.js";

const HEADINGS = ["Name", "Role", "Team", "Last sign-in", "Keys", "Budget", "#Actions"];
const NONE = "Nobody has signed in. Sign-in needs [oidc] in the manager's config.";

export function peoplePage() {
  const [list, search, pager] = [h("div.stack"), searchBox("Filter people"), new Pager(50, "people")];
  const feed = new Feed(() => read("people"), { everyS: 5 });

  function draw({ people, warnings: doubts }) {
    const matches = matcher(search.value);
    const found = people.filter((each) => matches(`${each.name} ${each.role} ${each.team ?? ""}`));
    const rows = pager.of(found).map(row);
    return [
      h("div.stack", {}, warnings(doubts)),
      rows.length ? table(HEADINGS, rows) : empty(people.length ? "Nobody matches." : NONE),
      pager.more(found.length),
    ];
  }

  return { element: card("People", search, list), update: () => patch(list, loaded(feed, draw)) };
}

function row({ name, role, team, signed_in_at: last, keys_stop_at: stop, keys, spending, refusal: why }) {
  const remove = async () => report((await admin("DELETE", named`people/${name}`)).message);
  return [
    name,
    [h("b", {}, name), refusal(why)],
    role ?? badge("no entry", "bad"),
    team ?? "none",
    day(last),
    [number(keys.length), keys.length > 0 && stop < pool.now && badge("stopped until a sign-in", "warn")],
    budgetLeft(spending),
    action("Remove", name, remove, { warning: "Their sessions, keys and batches end." }),
  ];
}
