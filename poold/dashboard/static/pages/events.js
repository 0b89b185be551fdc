// What the pool did, and why. The manager searches all the events that it has stored.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { redraw } from "../core/pool.js";
import { eventList } from "../ui/event-list.js";
import { card, empty, kept, loaded, Pager, searchBox, tick } from "../ui/widgets.js";

const MOST_SHOWN = 4800;

/** The newest first. A search is made once, and after that only newer events are asked for. */
export const eventFeed = (search) =>
  new Feed(
    async (query, previous) => {
      const { events } = await read("events/search", { ...query, after: previous?.[0]?.number });
      return [...events.reverse(), ...(previous ?? [])].slice(0, query.limit);
    },
    { subject: search },
  );

export function eventsPage() {
  const search = searchBox("Filter events");
  const onlyTrouble = kept(h("input", { type: "checkbox", onchange: redraw }), "Only trouble");
  const [list, pager] = [h("div"), new Pager(200, "events")];
  const feed = eventFeed(() => ({
    text: search.value.trim(),
    only_trouble: onlyTrouble.checked,
    limit: pager.limit + 1,
  }));

  function draw(events) {
    const none = search.value.trim() || onlyTrouble.checked ? "No stored event matches." : undefined;
    const more =
      events.length > MOST_SHOWN ? empty("Use the filter for older ones.") : pager.more(events.length, false);
    return [eventList(pager.of(events), { dates: true, none }), more];
  }

  return {
    element: card("Events", [tick("Only trouble", onlyTrouble), search], list),
    update: () => patch(list, loaded(feed, draw)),
  };
}
