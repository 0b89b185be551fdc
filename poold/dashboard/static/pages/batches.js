// Batches, with their progress and results. Who sees the pool sees all, but only an admin opens those of others.

import { download, linesOf, named, own, read, request, withQuery } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { duration, facts, moment, number } from "../core/format.js";
import { may } from "../core/roles.js";
import { action } from "../ui/action.js";
import { dialog, toast } from "../ui/dialogs.js";
import { badge, button, card, empty, loaded, meter, Pager, table } from "../ui/widgets.js";
import { problemsOf, submitDialog } from "./submit-batch.js";

const TONES = { completed: "awake", failed: "bad", expired: "warn", cancelled: "off", cancelling: "off" };
const LINES_PREVIEWED = 20;
const CHARS_PREVIEWED = 1000;

export function batchesPage() {
  const [body, pager] = [h("div"), new Pager(25, "batches")];
  const feed = new Feed(load, { subject: () => pager.limit });
  const draw = ({ batches, hasMore }) => [
    batches.length
      ? table(["Batch", "State", "Progress", "#Tokens", "#Actions"], batches.map(row))
      : empty("There are no batches. A batch is a file of requests, which run in the pool's idle time."),
    pager.more(hasMore ? Infinity : 0, false),
  ];
  const submit = button("Submit a batch", submitDialog, { class: "primary" });
  return { element: card("Batches", submit, body), update: () => patch(body, loaded(feed, draw)) };
}

/** Each batch gets the `routes` under which the visitor may cancel it and read its files, if there are any. */
async function load(limit) {
  const [all, mine] = await Promise.all([
    may("viewer") && read("batches", { limit }),
    !may("admin") && own("GET", withQuery("batches", { limit })),
  ]);
  const routesOf = (id) => (mine ? mine.data.some((each) => each.id === id) && "v1" : "admin");
  const { data, has_more: hasMore } = all || mine;
  return { batches: data.map((each) => ({ ...each, routes: routesOf(each.id) })), hasMore };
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
  const { id, status, routes, output_file_id: output, error_file_id: errors } = batch;
  const isUnderWay = ["validating", "in_progress"].includes(status);
  const hasEnded = status in TONES && status !== "cancelling";
  const offer = (label, run, props) => routes && action(label, id, run, { needs: "member", ...props });

  function file(label, fileId) {
    const [path, kind] = [routes + named`/files/${fileId}/content`, label.toLowerCase()];
    return offer(label, () => preview(`${label} of ${id}`, path, `${id}-${kind}.jsonl`), {
      blocked: !fileId && (hasEnded ? `It has no ${kind}.` : "Its files are made when it ends."),
    });
  }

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
    const reply = await (await request("POST", routes + named`/batches/${id}/cancel`)).json();
    toast(`${id} is ${reply.status}. The lines that were done are kept.`);
  }

  const blocked = !isUnderWay && `It is ${status} already.`;
  return [
    file("Results", output),
    batch.errors ? action("Errors", id, showProblems, { needs: "member" }) : file("Errors", errors),
    offer("Cancel batch", cancel, { blocked, warning: "It keeps its results, and its other lines are not run." }),
  ];
}

/** Shows a file's first lines, without loading the rest. */
async function preview(title, path, filename) {
  const rows = [];
  for await (const line of linesOf(await request("GET", path))) {
    const { custom_id: name, response, error } = JSON.parse(line);
    const { body } = response ?? {};
    const text =
      error?.message ?? body?.error?.message ?? body?.choices?.[0]?.message?.content ?? body?.choices?.[0]?.text;
    rows.push([name, h("code", {}, name), (text ?? JSON.stringify(body)).slice(0, CHARS_PREVIEWED)]);
    if (rows.length === LINES_PREVIEWED) break;
  }
  const save = action("Download", filename, () => download(path, filename), { class: "primary", needs: "member" });
  const extent = h(
    "small",
    {},
    rows.length === LINES_PREVIEWED ? `These are the first ${LINES_PREVIEWED} lines.` : "These are all its lines.",
  );
  dialog(title, h("div.row.apart", {}, extent, save), table(["Id", "Answer"], rows));
}
