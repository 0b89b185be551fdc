// The weights on the hosts' disks.

import { admin, read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { duration, facts, matcher, size, some, sum } from "../core/format.js";
import { modelNamed, pool } from "../core/pool.js";
import { action } from "../ui/action.js";
import { formDialog, report, toast } from "../ui/dialogs.js";
import {
  badge,
  button,
  card,
  empty,
  field,
  loaded,
  Pager,
  searchBox,
  setOptions,
  table,
  warnings,
} from "../ui/widgets.js";

const HEADINGS = ["Weights", "Host", "#Size", "Used by", "#Last used", "#Actions"];

export function weightsPage() {
  const [body, pruner, search, pager] = [
    h("div.stack"),
    h("span"),
    searchBox("Filter weights"),
    new Pager(50, "weights"),
  ];
  // Every host reads its disk for this list, so a larger pool is asked less often.
  const everyS = () => Math.max(feed.data.weights.some((each) => each.progress) ? 1 : 5, pool.workers.length / 3);
  const feed = new Feed(() => read("weights", {}, 70), { everyS });

  function draw({ weights, warnings: doubts }) {
    const matches = matcher(search.value);
    const found = weights.filter((each) => matches([each.source, each.worker_id, ...each.models].join(" ")));
    const total = `${size(sum(found, (each) => each.bytes))} in total`;
    return [
      h("div.stack", {}, warnings(doubts.slice(0, 5))),
      found.length
        ? [h("p.muted", {}, total), table(HEADINGS, pager.of(found).map(row))]
        : empty(weights.length ? "No weights match." : "No host holds any weights."),
      pager.more(found.length),
    ];
  }

  function update() {
    const warning = "Weights that poold has downloaded and that no model names are removed from every host.";
    patch(
      pruner,
      action("Prune", "weights", () => send("prune", {}), { warning }),
    );
    patch(body, loaded(feed, draw));
  }

  return {
    element: card(
      "Weights",
      [search, pruner, button("Download", pullDialog, { class: "primary", needs: "admin" })],
      body,
    ),
    update,
  };
}

async function send(verb, body) {
  const reply = await admin("POST", `weights/${verb}`, body);
  report(reply.message, reply.warnings);
}

/** What a model's start does with weights that it is still downloading. */
function startOf({ worker_id: host, models, incomplete }) {
  const instances = incomplete ? models.flatMap((alias) => modelNamed(alias)?.instances ?? []) : [];
  return instances.find((each) => each.worker_id === host && each.activity === "starting")?.detail;
}

function row(held) {
  const { source, revision, worker_id: host, models, error } = held;
  const progress = held.progress ?? startOf(held);
  const state = progress
    ? badge("downloading", "rising")
    : error
      ? badge("failed", "bad")
      : held.incomplete && badge("incomplete", "warn");
  return [
    `${host} ${source} ${revision}`,
    [h("b", {}, source), " ", state, h("small", {}, facts(revision?.slice(0, 12), progress, error))],
    host,
    size(held.bytes),
    some(models) || "no model",
    held.last_used ? `${duration(Math.max(pool.now - held.last_used, 1))} ago` : "never",
    actionFor(held),
  ];
}

function actionFor(held) {
  const { source, revision, worker_id: host } = held;
  const cancel = () => send("cancel", { source, worker_id: host });
  if (held.progress)
    return action("Cancel download", `of ${source} on ${host}`, cancel, { warning: "The files that are whole stay." });
  if (held.error) return action("Dismiss", `the download of ${source} on ${host}`, cancel);
  const blocked =
    (held.in_use &&
      `${some(held.models) || "A host that shares the cache"} needs them. Stop or delete that model first.`) ||
    (!held.downloaded && "poold removes only what it has downloaded itself.");
  return action("Remove", `${source} from ${host}`, () => send("remove", { source, revision, worker_id: host }), {
    blocked,
    warning: "A model that needs them later downloads them again.",
  });
}

function pullDialog() {
  const source = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const [revision, host] = [h("input", { placeholder: "main", spellcheck: "false" }), h("select")];
  setOptions(host, ["", ...pool.workers.map((each) => each.worker_id)], "", "Every host that could run it");

  async function pull() {
    const asked = {
      source: source.value.trim(),
      revision: revision.value.trim() || null,
      worker_id: host.value || null,
    };
    const reply = await admin("POST", "weights/pull", asked);
    toast([reply.message, ...reply.warnings.slice(0, 3)].join("\n"), reply.warnings.length ? "warn" : "off");
  }

  const fields = [
    field("Model", source, "An alias, or a Hugging Face id."),
    field("Revision", revision),
    field("Host", host),
  ];
  formDialog({ title: "Download weights ahead", verb: "Start", send: pull }, h("div.fields", {}, fields));
}
