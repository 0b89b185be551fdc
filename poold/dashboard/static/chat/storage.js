// Keeps the chat over a reload, for the visitor whose chat it is.

import { me } from "../core/roles.js";

/**
 * @typedef {object} Chat
 * @property {string} [name] The model's.
 * @property {Record<string, any>} [settings]
 * @property {import("./turns.js").Exchange[]} [exchanges]
 * @property {import("./turns.js").Question} [draft]
 * @property {boolean} [isLost] Even its text was too large.
 */

const ENTRY = "poold.chat";
/** @type {() => Chat} */
let current;

/** @returns {Chat} */
export function keptChat() {
  const { owner, chat } = JSON.parse(sessionStorage.getItem(ENTRY)) ?? {};
  return (owner === me.name && chat) || {};
}

/** @param {() => Chat} chatNow It is asked whenever the page is hidden or left. */
export function keepChat(chatNow) {
  current = chatNow;
  sessionStorage.setItem(ENTRY, JSON.stringify({ owner: me.name, chat: keptChat() }));
}

export const forgetChat = () => sessionStorage.removeItem(ENTRY);

/** Where the room is too small, the images go, the oldest first. */
function store() {
  // Signing out has removed the entry, and it must stay away.
  if (!current || !sessionStorage.getItem(ENTRY)) return;
  const chat = structuredClone(current());
  for (const question of [...chat.exchanges.map(([each]) => each), chat.draft]) {
    if (!question.images.length) continue;
    if (fits(chat)) return;
    question.lostImages = question.images.splice(0).length;
  }
  if (!fits(chat)) fits({ name: chat.name, settings: chat.settings, isLost: true });
}

/** @param {Chat} chat */
function fits(chat) {
  try {
    sessionStorage.setItem(ENTRY, JSON.stringify({ owner: me.name, chat }));
    return true;
  } catch {
    return false;
  }
}

addEventListener("pagehide", store);
// A phone may drop a hidden tab without notice.
document.addEventListener("visibilitychange", () => document.hidden && store());
