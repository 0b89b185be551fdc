// Follows the logs of a model's engines.

import { named, read } from "./api.js";
import { h, patch } from "./dom.js";
import { pool } from "./pool.js";
import { card, note, setOptions } from "./widgets.js";

const FIRST_LINES = 300;
const LINES_KEPT = 3000;
const COLOUR_CODES = /\x1b\[[0-9;]*[A-Za-z]/g;

export function logsPage(wanted) {
  const model = h("select", { "aria-label": "Model", onchange: () => (location.hash = named`logs/${model.value}`) });
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter lines", oninput: filter });
  const lines = h("div.log.tall", { role: "log", "aria-live": "off", "aria-label": "Log lines", tabindex: 0 });
  const trouble = h("div");
  let followed = null;
  let cursor = "";
  let reading = false;

  const hideUnlessWanted = (line) =>
    (line.hidden = !line.textContent.toLowerCase().includes(search.value.toLowerCase()));

  function filter() {
    [...lines.children].forEach(hideUnlessWanted);
  }

  function append(page) {
    const atTheEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 40;
    const fresh = page.lines.slice(-LINES_KEPT).map(({ worker_id: worker, instance, text }) => {
      const tone = /\b(ERROR|CRITICAL|Traceback)\b/.test(text) ? "bad" : /\bWARNING\b/.test(text) && "warn";
      return h(
        "div",
        { class: tone },
        h("span.muted", {}, `${worker} ${instance.slice(0, 6)} `),
        text.replace(COLOUR_CODES, ""),
      );
    });
    fresh.forEach(hideUnlessWanted);
    lines.append(...fresh);
    while (lines.children.length > LINES_KEPT) lines.firstChild.remove();
    if (atTheEnd) lines.scrollTop = lines.scrollHeight;
  }

  async function update() {
    setOptions(
      model,
      pool.models.map((each) => each.alias),
      wanted,
    );
    followed ??= wanted ?? (model.value || null);
    if (reading || !followed) return;
    reading = true;
    try {
      const page = await read(named`logs/${followed}`, { lines: FIRST_LINES, cursor });
      cursor = page.cursor;
      append(page);
      patch(trouble);
    } catch (error) {
      patch(trouble, note(error.message));
    }
    reading = false;
  }

  return { element: card("Logs", [model, search], trouble, lines), update };
}
