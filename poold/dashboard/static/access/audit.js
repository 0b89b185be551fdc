// Who has changed what.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { moment, shownValue } from "../core/format.js";
import { card, empty, loaded, Pager, searchBox, table } from "../ui/widgets.js";

const MOST_SHOWN = 9900;
const NO_MATCH = "No change matches. Give an actor's or a subject's whole name.";

function differences({ before, after }) {
  const sides = [before, after].filter(Boolean);
  return Object.keys({ ...before, ...after }).map((name) =>
    h("small.code", {}, `${name}: ${sides.map((side) => shownValue(side[name])).join(" → ")}`),
  );
}

export function auditPage() {
  const [actor, subject] = [searchBox("Only this actor", "Actor"), searchBox("Only this subject", "Subject")];
  const [list, pager] = [h("div"), new Pager(100, "changes")];
  const feed = new Feed((query) => read("audit", query), {
    everyS: 5,
    subject: () => ({ actor: actor.value.trim(), subject: subject.value.trim(), limit: pager.limit + 1 }),
  });

  function draw({ changes }) {
    const rows = pager
      .of(changes.toReversed())
      .map((change) => [
        `${change.time} ${change.action} ${change.subject}`,
        moment(change.time),
        [h("b", {}, change.actor), h("small", {}, change.via)],
        change.action,
        change.subject,
        differences(change),
      ]);
    const none = actor.value || subject.value ? NO_MATCH : "Nothing has been changed yet.";
    if (!rows.length) return empty(none);
    const more = changes.length < MOST_SHOWN && pager.more(changes.length, false);
    return [table(["Time", "Actor", "Action", "Subject", "Changes"], rows), more];
  }

  return { element: card("Audit", [actor, subject], list), update: () => patch(list, loaded(feed, draw)) };
}
