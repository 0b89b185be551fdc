// Follows the logs of a model's engines.

import { named, read } from "../core/api.js";
import { following, h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { matcher, number, plural } from "../core/format.js";
import { modelNamed, pool, redraw } from "../core/pool.js";
import { card, searchBox, setOptions } from "../ui/widgets.js";

const LINES_KEPT = 10_000;
const LINES_SHOWN = 1500;
// biome-ignore lint/suspicious/noControlCharactersInRegex: A terminal's colour codes begin with the escape character.
const COLOUR_CODES = /\x1b\[[0-9;]*[A-Za-z]/g;
let linesSeen = 0;

async function load(alias, previous) {
  const page = await read(named`logs/${alias}`, { lines: LINES_KEPT, cursor: previous?.cursor });
  if (previous && !page.lines.length) return { ...previous, cursor: page.cursor };
  const fresh = page.lines.map(({ worker_id: worker, instance, text }) => ({
    id: ++linesSeen,
    source: `${worker} ${instance.slice(0, 6)} `,
    text: text.replace(COLOUR_CODES, ""),
  }));
  return { cursor: page.cursor, lines: [...(previous?.lines ?? []), ...fresh].slice(-LINES_KEPT) };
}

function line({ id, source, text }) {
  const tone = /\b(ERROR|CRITICAL|Traceback)\b/.test(text) ? "bad" : /\bWARNING\b/.test(text) && "warn";
  return h("div", { key: id, class: tone }, h("span.muted", {}, source), text);
}

/** A model that no host has taken has no log, and a host that does not answer gives none. */
function whyEmpty({ error, instances, status }) {
  const silent = instances.find((each) => pool.unreachable.has(each.worker_id))?.worker_id;
  if (silent) return `Its log is on ${silent}, which is unreachable. ${pool.unreachable.get(silent)}`;
  if (error) return `No engine has started. ${error}`;
  const doing = instances.map((each) => each.detail).find(Boolean);
  if (doing) return `Nothing is logged yet: ${doing}.`;
  return status === "PENDING" ? "No engine has started, since it waits for its first request." : "Nothing is logged.";
}

/** The filter searches every line that was read, and not only those that are shown. */
export function logView(aliasOf) {
  const search = searchBox("Filter lines");
  const box = h("div.log", { role: "log", "aria-live": "off", "aria-label": "Log lines", tabindex: 0 });
  const summary = h("small");
  const feed = new Feed(load, { everyS: 1, subject: () => (modelNamed(aliasOf()) ? aliasOf() : null) });
  let drawn = {};

  function update() {
    const [lines, filter] = [feed.data?.lines, search.value.trim()];
    const missing = modelNamed(aliasOf())
      ? "Loading…"
      : aliasOf()
        ? `There is no model ${aliasOf()}.`
        : "There are no models yet.";
    const none =
      lines && modelNamed(aliasOf()) ? (lines.length ? "No line matches." : whyEmpty(modelNamed(aliasOf()))) : missing;
    if (drawn.lines === lines && drawn.filter === filter && drawn.none === none) return;
    const matches = matcher(filter);
    const found = (lines ?? []).filter((each) => matches(each.source + each.text));
    following(box, () => patch(box, found.length ? found.slice(-LINES_SHOWN).map(line) : h("p.muted", {}, none)));
    if (drawn.filter !== filter) box.scrollTop = box.scrollHeight;
    const isPart = found.length > LINES_SHOWN || (filter && lines);
    patch(
      summary,
      isPart && `${number(Math.min(found.length, LINES_SHOWN))} of the last ${plural(lines.length, "line")}`,
    );
    drawn = { lines, filter, none };
  }

  return { tools: [summary, search], box, update };
}

export function logsPage(wanted) {
  let alias = wanted;
  const onchange = () => {
    alias = model.value;
    history.replaceState(history.state, "", named`#logs/${alias}`);
    redraw();
  };
  const model = h("select", { "aria-label": "Model", onchange });
  const view = logView(() => alias);
  view.box.classList.add("tall");

  function update() {
    const aliases = pool.models.map((each) => each.alias);
    alias ??= aliases[0];
    setOptions(model, [...new Set([...aliases, alias ?? ""])], alias, "No models");
    view.update();
  }

  return { element: card("Logs", [model, view.tools], view.box), update };
}
