// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

const SVG_TAGS = new Set(["svg", "path", "rect", "title"]);

/**
 * h("button.primary", { onclick }, "Save"). A `key` lets `patch` follow an element that moves.
 * @template {string} Selector
 * @param {Selector} selector
 * @param {Props} [props]
 * @param {...Content} children
 * @returns {ElementOf<Selector>}
 */
export function h(selector, props = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  /** @type {any} */
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(props)) {
    if (value == null || value === false) continue;
    if (name === "class") classes.push(value);
    else if (name === "key") element.dataset.key = value;
    // The content security policy forbids a style attribute, but not the style object.
    else if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.append(...nodesOf(children));
  return element;
}

/**
 * Gives `parent` these children but keeps the nodes that it has, and with them focus, selection and scrolling.
 * @param {Element} parent
 * @param {...Content} children
 */
export function patch(parent, ...children) {
  const wanted = nodesOf(children);
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.children].filter(keyOf)) {
    if (keys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  wanted.forEach((fresh, place) => {
    const here = parent.childNodes[place];
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : !keyOf(here) && here;
    const node = old && old !== fresh && old.nodeName === fresh.nodeName ? updated(old, fresh) : fresh;
    if (node === here) return;
    if (here && !keyOf(here) && !keyOf(node)) here.replaceWith(node);
    else parent.insertBefore(node, here ?? null);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function updated(old, fresh) {
  if (old.isEqualNode(fresh) && !old.onclick && !old.querySelector?.("button")) return old;
  if (old.nodeType === Node.TEXT_NODE) return isSelected(old) ? old : Object.assign(old, { data: fresh.data });
  // Whether a fold is open is the user's choice.
  for (const name of old.getAttributeNames())
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  patch(old, ...fresh.childNodes);
  return old;
}

/** New text would end the selection, so it waits until the user is done. */
const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);

const keyOf = (node) => node?.dataset?.key;

function nodesOf(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/** Makes a change, and keeps a box that was scrolled to its end there. */
export function following(box, change) {
  const atTheEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atTheEnd) box.scrollTop = box.scrollHeight;
}
