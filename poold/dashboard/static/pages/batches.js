// Every key's batches, with their progress and results.

import { admin, download, linesOf, named, read, request } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { duration, facts, moment, number } from "../core/format.js";
import { action } from "../ui/action.js";
import { dialog, toast } from "../ui/dialogs.js";
import { badge, button, card, empty, loaded, meter, Pager, table } from "../ui/widgets.js";
import { problemsOf, submitDialog } from "./submit-batch.js";

const TONES = { completed: "awake", failed: "bad", expired: "warn", cancelled: "off", cancelling: "off" };
const LINES_PREVIEWED = 20;
const CHARS_PREVIEWED = 1000;

export function batchesPage() {
  const [body, pager] = [h("div"), new Pager(25, "batches")];
  const feed = new Feed((limit) => read("batches", { limit }), { subject: () => pager.limit });
  const draw = ({ data, has_more: hasMore }) => [
    data.length
      ? table(["Batch", "State", "Progress", "#Tokens", "#Actions"], data.map(row))
      : empty("There are no batches. A batch is a file of requests, which run in the pool's idle time."),
    pager.more(hasMore ? Infinity : 0, false),
  ];
  const submit = button("Submit a batch", submitDialog, { class: "primary", needs: "admin" });
  return { element: card("Batches", submit, body), update: () => patch(body, loaded(feed, draw)) };
}

function row(batch) {
  const { id, status, lines_not_run: notRun = 0 } = batch;
  const { total, completed } = batch.request_counts;
  const failed = batch.request_counts.failed - notRun;
  const done = facts(
    `${number(completed + failed)} of ${number(total)} done`,
    failed && `${number(failed)} failed`,
    notRun && `${number(notRun)} not run`,
  );
  const shares = [
    [completed / total, "awake"],
    [failed / total, "bad"],
  ];
  return [
    id,
    [h("code", {}, id), h("small", {}, facts(moment(batch.created_at), batch.model, batch.endpoint))],
    [
      badge(status.replace("_", " "), TONES[status] ?? "rising"),
      h("small", {}, batch.waiting_for ?? problemsOf(batch)[0]),
    ],
    total > 0 && [
      meter(done, shares),
      h("small", {}, facts(done, batch.seconds_left != null && `${duration(batch.seconds_left)} left`)),
    ],
    number(batch.usage.total_tokens),
    h("div.row.tight", {}, actions(batch)),
  ];
}

function actions(batch) {
  const { id, status, output_file_id: output, error_file_id: errors } = batch;
  const isUnderWay = ["validating", "in_progress"].includes(status);
  const hasEnded = status in TONES && status !== "cancelling";
  const file = (label, fileId) =>
    action(label, id, () => preview(`${label} of ${id}`, fileId, `${id}-${label.toLowerCase()}.jsonl`), {
      blocked: !fileId && (hasEnded ? `It has no ${label.toLowerCase()}.` : "Its files are made when it ends."),
    });

  const showProblems = () =>
    dialog(
      `Errors of ${id}`,
      h(
        "ul",
        {},
        problemsOf(batch).map((each) => h("li", {}, each)),
      ),
    );

  async function cancel() {
    const reply = await admin("POST", named`batches/${id}/cancel`);
    toast(`${id} is ${reply.status}. The lines that were done are kept.`);
  }

  const blocked = !isUnderWay && `It is ${status} already.`;
  return [
    file("Results", output),
    batch.errors ? action("Errors", id, showProblems, { needs: "viewer" }) : file("Errors", errors),
    action("Cancel batch", id, cancel, { blocked, warning: "It keeps its results, and its other lines are not run." }),
  ];
}

/** Shows a file's first lines, without loading the rest. */
async function preview(title, fileId, filename) {
  const [path, rows] = [named`files/${fileId}/content`, []];
  for await (const line of linesOf(await request("GET", `admin/${path}`))) {
    const { custom_id: name, response, error } = JSON.parse(line);
    const { body } = response ?? {};
    const text =
      error?.message ?? body?.error?.message ?? body?.choices?.[0]?.message?.content ?? body?.choices?.[0]?.text;
    rows.push([name, h("code", {}, name), (text ?? JSON.stringify(body)).slice(0, CHARS_PREVIEWED)]);
    if (rows.length === LINES_PREVIEWED) break;
  }
  const save = action("Download", filename, () => download(path, filename), { class: "primary" });
  const extent = h(
    "small",
    {},
    rows.length === LINES_PREVIEWED ? `These are the first ${LINES_PREVIEWED} lines.` : "These are all its lines.",
  );
  dialog(title, h("div.row.apart", {}, extent, save), table(["Id", "Answer"], rows));
}
