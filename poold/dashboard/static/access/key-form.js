// The dialogs that make, change and rotate a key, and show a new secret once.

import { admin, named } from "../core/api.js";
import { h } from "../core/dom.js";
import { day } from "../core/format.js";
import { may } from "../core/roles.js";
import { copy, dialog, formDialog, report } from "../ui/dialogs.js";
import { button, field, setOptions, warnings } from "../ui/widgets.js";
import { amountIn, amountInput, budgetFields } from "./budgets.js";

/** Without a `key`, it makes one. */
export function keyDialog(teams, key) {
  const name = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const placeholder = key?.models?.length === 0 ? "none" : "all";
  const models = h("input", { placeholder, spellcheck: "false", value: key?.models?.join(", ") });
  const expires = h("input", { type: "date", value: key?.expires_at != null && day(key.expires_at) });
  const [rpm, tpm] = [key?.rpm, key?.tpm].map((value) => amountInput(value, "no limit", { min: 1 }));
  const priority = amountInput(key?.priority || null, "0", { min: null });
  const [team, budget] = [h("select"), budgetFields(key?.budget)];
  setOptions(team, [...new Set(["", ...teams, key?.team ?? ""])], key?.team ?? "", "none");
  const role = h("select");
  setOptions(role, ["client", "viewer", "operator", "admin"], key?.role ?? "client");
  const networks = h("input", { placeholder: "none", spellcheck: "false", value: key?.networks.join(", ") });
  const listIn = (input) => input.value.split(/[\s,]+/).filter(Boolean);

  function values() {
    const allowed = listIn(models);
    return {
      models: allowed.length ? allowed : null,
      team: team.value || null,
      role: role.value,
      networks: listIn(networks),
      rpm: amountIn(rpm),
      tpm: amountIn(tpm),
      priority: amountIn(priority) ?? 0,
      expires_at: expires.value || null,
      budget: budget.read(),
    };
  }

  const saved = values();

  async function create() {
    const made = await admin("POST", "keys", { name: name.value.trim(), ...values() });
    return () => reveal(made);
  }

  // Only what was edited is sent, so that another admin's change to a different field stays.
  async function save() {
    const edited = Object.entries(values()).filter(
      ([at, value]) => JSON.stringify(value) !== JSON.stringify(saved[at]),
    );
    const changed = await admin("PATCH", named`keys/${key.name}`, Object.fromEntries(edited));
    report(`The key ${key.name} is saved.`, changed.warnings);
  }

  formDialog(
    key
      ? { title: `Edit key ${key.name}`, verb: "Save", send: save }
      : { title: "New API key", verb: "Create", send: create },
    h(
      "div.fields",
      {},
      !key && field("Name", name, "Usage is counted under it."),
      field("Models", models, "Separate them by commas."),
      may("admin") && field("Team", team, "Its budget holds beside the key's own."),
      may("admin") && field("Role", role, "A viewer sees the pool, and an operator also wakes, stops and drains."),
      may("admin") && field("Networks", networks, "Requests from these, such as 10.1.0.0/16, need no key."),
    ),
    h(
      "div.fields.short",
      {},
      field("Requests a minute", rpm),
      field("Tokens a minute", tpm),
      may("admin") && field("Priority", priority),
      field("Expires (00:00 UTC)", expires),
    ),
    budget.element,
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
