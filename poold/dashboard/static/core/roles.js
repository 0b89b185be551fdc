// Who the visitor is, and what they may do. This only tidies the page: the router checks every call.

import { adminKey, own, request } from "./api.js";

const RANKS = ["member", "lead", "viewer", "operator", "admin"];
// Whoever sees the pool without a role does so because it has no admin key.
const UNKNOWN = { name: null, role: "admin", team: null, isPerson: false };

export const me = { ...UNKNOWN };

/** Whether the pool has sign-in. It is null until that is known. */
export const signIn = { isOffered: null };

/**
 * `need` is a role, or "keys" for changing the keys of others.
 * @type {(need: string) => boolean}
 */
export const may = (need) =>
  need === "keys" ? ["lead", "admin"].includes(me.role) : RANKS.indexOf(me.role) >= RANKS.indexOf(need);

/** A person is asked for each time, since all tabs share the cookie and someone else may have signed in. */
export async function learnRole() {
  signIn.isOffered ??= (await (await request("GET", "auth", { key: null })).json()).enabled;
  if ((me.name && !me.isPerson) || !(adminKey.get() || signIn.isOffered)) return;
  const found = await own("GET", "me");
  if (me.isPerson && (found.name !== me.name || found.role !== me.role)) startOver();
  else if (RANKS.includes(found.role)) Object.assign(me, found, { isPerson: !adminKey.get() });
}

export const forgetRole = () => Object.assign(me, UNKNOWN);

/** Nothing of the last visitor stays in the tab, such as a chat. */
export function startOver() {
  addEventListener("pagehide", () => sessionStorage.clear());
  location.reload();
}
