// The chat page. It is built once, so that leaving it loses nothing.

import { named, read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { pool, redraw, watch } from "../core/pool.js";
import { may } from "../core/roles.js";
import { taskOf } from "../models/calling.js";
import { toast } from "../ui/dialogs.js";
import { stateOfModel } from "../ui/levels.js";
import { button, card, form, note, setOptions } from "../ui/widgets.js";
import { Conversation } from "./conversation.js";
import { Attachments } from "./images.js";
import { chatSettings } from "./settings.js";
import { forgetChat, keepChat, keptChat } from "./storage.js";
import { lostNote } from "./turns.js";

let page;

// The sign-in page follows, and whoever signs in there may be someone else.
watch(() => {
  if (pool.error?.status !== 401) return;
  page?.stop();
  page = undefined;
  forgetChat();
});

/** @param {string} [wanted] The model's name. */
export function chatPage(wanted) {
  page ??= buildPage();
  const splits = new Feed(async () => (may("viewer") ? (await read("splits")).splits : []), { everyS: 5 });
  const { turns } = page;
  if (wanted) page.choose(wanted);
  requestAnimationFrame(() => turns.scrollTo(0, turns.scrollHeight));
  return { element: page.element, update: () => page.update(splits.data) };
}

/** A member sees only cards, among which are the splits and the other names. */
const offered = () =>
  may("viewer")
    ? pool.models.map((each) => ({ ...each, isUp: !["failed", "stopped"].includes(stateOfModel(each).group) }))
    : pool.cards.map((each) => ({ ...each, alias: each.id, other_names: [], isUp: each.state !== "unavailable" }));

/** What a name can do. A split can do what all its models can, and nothing is known of some servers. */
function profileOf(name, splits) {
  const split = splits.find((each) => each.name === name);
  const targets = Object.keys(split?.targets ?? {}).filter((each) => split.targets[each] > 0);
  const models = offered().filter((each) =>
    [each.alias, ...each.other_names].some((own) => own === name || targets.includes(own)),
  );
  const known = models.map((each) => each.capabilities).filter((each) => each.length);
  const task = known.map(taskOf).find((each) => each !== "chat");
  return {
    targets,
    noChat: !name
      ? "There are no models yet."
      : task && `${name} is a model for ${task}, so it cannot chat. Its page shows how to call it.`,
    noImages: known.some((each) => !each.includes("vision")) && `${name} does not take images.`,
  };
}

/** A chat model, and if possible one that will answer. */
function firstChoice() {
  const models = offered().filter((each) => taskOf(each.capabilities) === "chat");
  return (models.find((each) => each.isUp) ?? models[0])?.alias;
}

function buildPage() {
  const stored = keptChat();
  const [conversation, settings, attachments] = [
    new Conversation(stored.exchanges),
    chatSettings(stored.settings),
    new Attachments(),
  ];
  let { name } = stored;
  let profile = profileOf(name, []);
  const model = h("select", { "aria-label": "Model", onchange: () => choose(model.value) });
  const text = h("textarea", {
    rows: 2,
    placeholder: "Enter sends. Shift+Enter breaks the line.",
    "aria-label": "Message",
  });
  const attach = button("Image", () =>
    profile.noImages ? toast(profile.noImages, "off") : attachments.chooser.click(),
  );
  const submit = h("button.primary", {}, "Send");
  const stop = button("Stop", () => {
    conversation.stop();
    typeOn();
  });
  const hindrance = h("div", { role: "status" });
  const typeOn = () => text.focus();
  const draft = () => ({ text: text.value, images: attachments.images });
  let lostImages;

  /** @param {import("./turns.js").Question} question */
  function setDraft(question) {
    text.value = question.text;
    attachments.set(question.images);
    lostImages = question.lostImages;
  }

  function choose(chosen) {
    name = chosen;
    history.replaceState(null, "", named`#chat/${name}`);
    redraw();
  }

  async function send() {
    const question = { ...draft(), text: text.value.trim() };
    typeOn();
    if (conversation.isBusy || profile.noChat || !(question.text || question.images.length)) return;
    if (question.images.length && profile.noImages) return toast(profile.noImages, "bad");
    setDraft({ text: "", images: [] });
    const how = {
      model: name,
      targets: profile.targets,
      takesImages: !profile.noImages,
      system: settings.system(),
      numbers: settings.numbers(),
      key: settings.key(),
    };
    const answering = conversation.send(question, how);
    redraw();
    if ((await answering).hasFailed && !text.value && !attachments.images.length) setDraft(question);
    redraw();
  }

  function clear() {
    conversation.clear();
    redraw();
    typeOn();
  }

  function update(splits) {
    const models = offered().flatMap((each) => [each.alias, ...each.other_names]);
    const names = [...models, ...(splits ?? []).map((each) => each.name)];
    name ||= firstChoice() ?? names[0];
    profile = profileOf(name, splits ?? []);
    if (name && splits && !names.includes(name)) profile.noChat = `There is no model ${name}.`;
    setOptions(model, [...new Set([...names, name ?? ""])], name, "No models");
    const leftOut = profile.noImages && conversation.hasImages && `${profile.noImages} The earlier ones are left out.`;
    const warning = profile.noChat || leftOut;
    patch(hindrance, warning && note(warning, "warn"), lostNote(lostImages));
    submit.ariaDisabled = String(Boolean(profile.noChat) || conversation.isBusy);
    stop.ariaDisabled = String(!conversation.isBusy);
    attach.ariaDisabled = String(Boolean(profile.noImages));
  }

  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  text.onpaste = (event) => profile.noImages || attachments.add([...event.clipboardData.files]);
  const buttons = h("div.row.tight", {}, attach, attachments.chooser, stop, submit);
  const composer = form(send, hindrance, attachments.element, h("div.composer", {}, text, buttons));
  const element = h(
    "div.chat",
    {},
    card("Chat", [model, button("Clear", clear)], settings.element, conversation.element, composer),
  );
  if (stored.draft) setDraft(stored.draft);
  if (stored.isLost) toast("The browser had no room to keep the chat over the reload.", "warn");
  keepChat(() => ({ name, settings: settings.toStore(), exchanges: conversation.exchanges, draft: draft() }));
  return { element, turns: conversation.element, choose, update, stop: () => conversation.stop() };
}
