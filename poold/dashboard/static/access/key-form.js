// The dialogs that make, change and rotate a key, and show a new secret once.

import { admin, named } from "../core/api.js";
import { h } from "../core/dom.js";
import { day } from "../core/format.js";
import { may } from "../core/roles.js";
import { copy, dialog, formDialog, report } from "../ui/dialogs.js";
import { entryOf } from "../ui/rival.js";
import { button, field, setOptions, warnings } from "../ui/widgets.js";
import { amountIn, amountInput } from "./budgets.js";
import { limitFields, listIn } from "./limits.js";

/** Without a `key`, it makes one. */
export function keyDialog(teams, key) {
  const name = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const expires = h("input", { type: "date", value: key?.expires_at != null && day(key.expires_at) });
  const priority = amountInput(key?.priority || null, "0", { min: null });
  const [team, limits] = [h("select"), limitFields(key)];
  setOptions(team, [...new Set(["", ...teams, key?.team ?? ""])], key?.team ?? "", "none");
  const role = h("select");
  setOptions(role, ["client", "viewer", "operator", "admin"], key?.role ?? "client");
  const networks = h("input", { placeholder: "none", spellcheck: "false", value: key?.networks.join(", ") });

  function values() {
    return {
      ...limits.read(),
      team: team.value || null,
      role: role.value,
      networks: listIn(networks),
      priority: amountIn(priority) ?? 0,
      expires_at: expires.value || null,
    };
  }

  const saved = values();

  async function create() {
    const made = await admin("POST", "keys", { name: name.value.trim(), ...values() });
    return () => reveal(made);
  }

  // Only what was edited is sent, since the form does not show the time of an expiry.
  async function save() {
    const edited = Object.entries(values()).filter(
      ([at, value]) => JSON.stringify(value) !== JSON.stringify(saved[at]),
    );
    const changed = await admin("PATCH", named`keys/${key.name}`, {
      ...Object.fromEntries(edited),
      version: key.version,
    });
    report(`The key ${key.name} is saved.`, changed.warnings);
  }

  formDialog(
    key
      ? {
          title: `Edit key ${key.name}`,
          verb: "Save",
          send: save,
          basis: entryOf("keys", key, (latest) => keyDialog(teams, latest)),
        }
      : { title: "New API key", verb: "Create", send: create },
    h(
      "div.fields",
      {},
      !key && field("Name", name, "Usage is counted under it."),
      limits.models,
      may("admin") && field("Team", team, "Its limits hold beside the key's own."),
      may("admin") && field("Role", role, "A viewer sees the pool, and an operator also wakes, stops and drains."),
      may("admin") && field("Networks", networks, "Requests from these, such as 10.1.0.0/16, need no key."),
    ),
    h(
      "div.fields.short",
      {},
      limits.rates,
      may("admin") && field("Priority", priority),
      field("Expires (00:00 UTC)", expires),
    ),
    limits.rest,
  );
}

export function rotationDialog({ name }) {
  const hours = amountInput(null, "0", { step: "any" });

  async function send() {
    const made = await admin("POST", named`keys/${name}/rotate`, { overlap_s: 3600 * (amountIn(hours) ?? 0) });
    return () => reveal(made);
  }

  const hint = "The old secret works for this long. The key's usage, files and budget stay.";
  formDialog({ title: `Rotate key ${name}`, verb: "Rotate", send }, field("Overlap in hours", hours, hint));
}

export function reveal(made) {
  const secret = h("input.code", { readonly: true, autofocus: true, value: made.key, "aria-label": "The new key" });
  const buttons = [button("Done", () => shown.close()), button("Copy", () => copy(secret), { class: "primary" })];
  const shown = dialog(
    `The key for ${made.name}`,
    h("p", {}, "Copy it now. poold keeps only its hash."),
    secret,
    warnings(made.warnings),
    h("footer", {}, buttons),
  );
  secret.select();
}
