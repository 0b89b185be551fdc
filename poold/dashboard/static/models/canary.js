// A model's canary beside its stable version.

import { admin, named, nullIfGone, read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { cost, duration, facts, moment, number, shownValue } from "../core/format.js";
import { modelNamed } from "../core/pool.js";
import { may } from "../core/roles.js";
import { action, whyFixed } from "../ui/action.js";
import { report } from "../ui/dialogs.js";
import { badge, card, loaded, note, table } from "../ui/widgets.js";
import { reportChange } from "./actions.js";

const SURE = 0.99;
const MEASURES = {
  wait_s: ["Wait", duration],
  ttft_s: ["First token", duration],
  duration_s: ["Duration", duration],
  tokens_per_s: ["Tokens a second", (value) => number(value, 1)],
  reply_tokens: ["Tokens in a reply", number],
};

export function canaryView(alias) {
  const isRunning = () => Boolean(modelNamed(alias)?.has_canary);
  const figures = new Feed(() => read(named`models/${alias}/canary`).catch(nullIfGone), {
    subject: () => isRunning() || null,
  });
  const pairs = new Feed(() => read(named`models/${alias}/canary/pairs`).catch(nullIfGone), {
    subject: () => (isRunning() && figures.data?.mirror && may("admin")) || null,
  });
  const [tools, body] = [h("div.row"), h("div.stack")];
  const element = card("Canary", tools, body);

  function update() {
    element.hidden = !isRunning();
    if (element.hidden) return;
    patch(tools, actions(modelNamed(alias)));
    patch(body, [loaded(figures, comparison), figures.data?.mirror && pairs.data && pairTable(pairs.data.pairs)]);
  }

  return { element, update, instances: () => figures.data?.canary.instances ?? [] };
}

function actions({ alias, files }) {
  const promote = async () => reportChange(await admin("POST", named`models/${alias}/promote`));
  const abort = async () => report((await admin("DELETE", named`models/${alias}/canary`)).message);
  return [
    action("Promote", alias, promote, {
      blocked: whyFixed(alias, files),
      warning: "The canary becomes the model. Its engines keep running, and replace the stable ones.",
    }),
    action("Abort", `the canary of ${alias}`, abort, {
      warning: "The canary ends, and the stable version serves all requests.",
    }),
  ];
}

function comparison({ stable, canary, confidence, changed, spec, percent, mirror, started_at }) {
  const row = (label, show, sure) => [label, label, show(stable), show(canary), verdict(sure)];
  const spread = ({ median, p95 }, show) => (median == null ? "–" : `${show(median)} / ${show(p95)}`);
  const rows = [
    row("State", (side) => side.status.toLowerCase()),
    row("Requests", (side) => number(side.requests)),
    row("Failed", (side) => number(side.failed), confidence.failed),
    ...Object.entries(MEASURES).map(([name, [label, show]]) =>
      row(label, (side) => spread(side[name], show), confidence[name]),
    ),
    row("Cost", (side) => cost(side.cost)),
  ];
  const changes = changed.map((name) => h("li", {}, h("code", {}, name), ` ${shownValue(spec[name])}`));
  return [
    h("p.muted", {}, facts(`${mirror ? "Copies of " : ""}${percent}% of the sessions`, `since ${moment(started_at)}`)),
    h("ul.changes", {}, changes),
    canary.error && note(canary.error, "warn"),
    table(["Measure", "#Stable", "#Canary", "Difference"], rows),
    h("small", {}, "Each pair of figures is the median and the 95th percentile."),
  ];
}

function verdict(confidence) {
  if (confidence === undefined) return "";
  if (confidence === null) return "too few requests";
  const sure = `${Math.floor(1000 * confidence) / 10}% sure`;
  return confidence >= SURE ? badge(sure, "warn") : `may be chance (${sure})`;
}

function pairTable(pairs) {
  const text = (content) => h("pre.log", { tabindex: 0 }, content);
  const rows = pairs.slice(-5).map((each) => [each.time, text(each.request), text(each.stable), text(each.canary)]);
  return rows.length > 0 && table(["Request", "Stable answer", "Canary's answer"], rows.reverse());
}
