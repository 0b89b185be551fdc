// Makes the command with which one more host joins the pool.

import { admin } from "../core/api.js";
import { h } from "../core/dom.js";
import { moment } from "../core/format.js";
import { codeBlock, dialog, formDialog } from "../ui/dialogs.js";
import { button, choice, field } from "../ui/widgets.js";

const HOUR_S = 3600;
const LIFETIMES = { "1 hour": HOUR_S, "1 day": 24 * HOUR_S, "1 week": 168 * HOUR_S };
const FIRST_TIME =
  "The first invitation gives the pool its own CA, and opens the manager's and the worker's port to hosts with its " +
  "certificates. poold restarts for that, and its engines stay up.";

export const inviteButton = () => button("Invite a host", inviteDialog, { needs: "admin" });

function inviteDialog() {
  const lasting = choice("Valid for", LIFETIMES);

  async function send() {
    const invite = await admin("POST", "invites", { expires_s: Number(lasting.value) });
    return () => reveal(invite);
  }

  formDialog({ title: "Invite a host", verb: "Invite", send }, h("p", {}, FIRST_TIME), field("Valid for", lasting));
}

/** @param {{ token: string, expires_at: number }} invite */
function reveal({ token, expires_at: expiry }) {
  const shown = dialog(
    "The invitation",
    h("p", {}, `Run this on the new host before ${moment(expiry).slice(0, 16)}. It works once, and is shown only now.`),
    h("div.raw", {}, codeBlock(`sudo poold join ${token}`)),
    h(
      "footer",
      {},
      button("Done", () => shown.close()),
    ),
  );
}
