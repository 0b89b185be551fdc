// An input for one value, chosen by the value's JSON schema.

import { h } from "../core/dom.js";
import { capitalised } from "../core/format.js";
import { field } from "../ui/widgets.js";
import { argvOf, survivesLines } from "./argv.js";

const SCALARS = ["integer", "number", "boolean"];

/**
 * @typedef {object} Input
 * @property {HTMLElement} element
 * @property {() => string} text Empty while the default holds.
 * @property {() => any} read Null for the default. It throws if the text cannot be read.
 * @property {(value: any) => void} write
 * @property {string} [format] How a value is written.
 * @property {boolean} [isTick]
 * @property {boolean} [isGroup]
 */

/** @type {(schema: Record<string, any>, options?: { isSecret?: boolean }) => Input} */
export function inputFor(schema, { isSecret = false } = {}) {
  const { type, properties, additionalProperties: values } = schema;
  if (schema.enum) return select(schema.enum.map((each) => [each, each]));
  if (type === "boolean") return "default" in schema ? checkbox() : select(Object.entries({ yes: true, no: false }));
  if (schema.format === "argv") return argv();
  if (type === "array") return list(schema.items.enum);
  if (properties && Object.values(properties).every((each) => SCALARS.includes(each.type))) return group(properties);
  if (type === "object") return values?.type === "string" ? pairs() : json();
  if (schema.contentMediaType) return textual(area(), String, String);
  return line(schema, isSecret);
}

function textual(element, parse, show, format) {
  return {
    element,
    format,
    text: () => element.value.trim(),
    read: () => (element.value.trim() ? parse(element.value.trim()) : null),
    write(value) {
      element.value = value == null || (typeof value === "object" && !Object.keys(value).length) ? "" : show(value);
    },
  };
}

function line(schema, isSecret) {
  const isNumber = SCALARS.includes(schema.type);
  const element = h("input", {
    type: isSecret ? "password" : "text",
    inputmode: isNumber && "decimal",
    autocomplete: "off",
    spellcheck: "false",
    placeholder: schema.default,
  });
  // What is no number is sent as text, so that the daemon names the mistake.
  const parse = (text) => (isNumber && Number.isFinite(Number(text)) ? Number(text) : text === '""' ? "" : text);
  return textual(element, parse, (value) => (value === schema.default ? "" : String(value) || '""'));
}

function select(options) {
  const values = new Map(options);
  const element = h(
    "select",
    {},
    ["", ...values.keys()].map((text) => h("option", { value: text }, text || "automatic")),
  );
  return textual(
    element,
    (text) => values.get(text),
    (value) => options.find(([, each]) => each === value)?.[0] ?? "",
  );
}

function checkbox() {
  const element = h("input", { type: "checkbox" });
  return {
    element,
    isTick: true,
    text: () => (element.checked ? "yes" : ""),
    read: () => element.checked || null,
    write(value) {
      element.checked = Boolean(value);
    },
  };
}

const area = () => h("textarea.code", { rows: 2, spellcheck: "false" });

const linesIn = (text) => text.split("\n").flatMap((each) => each.trim() || []);

/** Whether a value would come back changed from a line of its own. */
const needsJson = (text) => text !== text.trim() || text.includes("\n");

function asLines(items) {
  const isOdd = (each) => !each || needsJson(each) || each.startsWith("[");
  return items.some(isOdd) ? JSON.stringify(items) : items.join("\n");
}

function list(choices) {
  const parse = (text) => (text.startsWith("[") ? JSON.parse(text) : linesIn(text));
  return textual(area(), parse, asLines, `One on each line${choices ? `, of: ${choices.join(", ")}` : ""}.`);
}

function argv() {
  const parse = (text) => (text.startsWith("[") ? JSON.parse(text) : argvOf(linesIn(text)));
  const show = (items) => (survivesLines(items) ? asLines(items) : JSON.stringify(items));
  return textual(area(), parse, show, "On one line as for a shell, or one argument on each line.");
}

function pairs() {
  function pair(text) {
    const at = text.indexOf("=");
    if (at < 1) throw new Error("each line must be NAME=value");
    return [text.slice(0, at).trim(), text.slice(at + 1).trim()];
  }
  const parse = (text) => (text.startsWith("{") ? JSON.parse(text) : Object.fromEntries(linesIn(text).map(pair)));
  const show = (table) =>
    Object.entries(table).some(([name, value]) => name.includes("=") || needsJson(value))
      ? JSON.stringify(table)
      : Object.entries(table)
          .map((each) => each.join("="))
          .join("\n");
  return textual(area(), parse, show, "NAME=value on each line.");
}

export const json = () => textual(area(), JSON.parse, JSON.stringify, "A JSON object.");

function group(properties) {
  const parts = Object.entries(properties).map(([name, schema]) => ({ name, schema, input: inputFor(schema) }));
  const isSet = () => parts.some(({ input }) => input.text());
  const title = (name) => capitalised(name.replace(/_s$/, " (s)").replaceAll("_", " "));
  return {
    element: h(
      "div.fields.short",
      {},
      parts.map(({ name, input }) => field(title(name), input.element)),
    ),
    isGroup: true,
    text: () => (isSet() ? JSON.stringify(parts.map(({ input }) => input.text())) : ""),
    read: () =>
      isSet()
        ? Object.fromEntries(parts.map(({ name, schema, input }) => [name, input.read() ?? schema.default ?? null]))
        : null,
    write(value) {
      for (const { name, input } of parts) input.write(value?.[name]);
    },
  };
}
