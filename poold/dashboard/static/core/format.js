// Figures as people read them.

export const GIB = 2 ** 30;

/** @type {<Item>(items: Item[], amountOf: (item: Item) => number) => number} */
export const sum = (items, amountOf) => items.reduce((total, item) => total + amountOf(item), 0);

/** @type {(value: number, digits?: number) => string} */
export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

/** @type {(bytes: number) => string} */
export const gib = (bytes) => `${number(bytes / GIB, 1)} GiB`;

/** @type {(bytes: number) => string} */
export const size = (bytes) => (bytes < GIB ? `${number(bytes / 2 ** 20, 1)} MiB` : gib(bytes));

/** @type {(count: number, noun: string) => string} */
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(seconds: number | null) => string} */
export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 90) return `${number(seconds, seconds < 10 ? 1 : 0)} s`;
  return seconds < 5400 ? `${number(seconds / 60)} min` : `${number(seconds / 3600, 1)} h`;
}

/** @type {(time: number) => string} */
export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");

/**
 * In the browser's zone. Swedish writes dates as ISO 8601 does.
 * @type {(time: number) => string}
 */
export const moment = (time) => new Date(time * 1000).toLocaleString("sv");

/**
 * In UTC, as usage and expiry are.
 * @type {(time: number) => string}
 */
export const day = (time) => (time < 253402300800 ? new Date(time * 1000).toISOString().slice(0, 10) : "after 9999");

/** @type {(value: number) => string} */
export const cost = (value) =>
  value < 1 ? value.toLocaleString("en", { maximumSignificantDigits: 3 }) : number(value, 2);

/** @type {(index: number) => string} */
export const deviceName = (index) => (index < 0 ? "RAM" : `GPU ${index}`);

/** @type {(workerId: string, devices: number[]) => string} */
export const placeName = (workerId, devices) => `${workerId} ${devices.map(deviceName).join(", ")}`.trim();

/** @type {(text: string) => string} */
export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

/** The parts that are present, on one line. */
export const facts = (...parts) => parts.flat().filter(Boolean).join(" · ");

/**
 * A few names, so that a message stays short in a large pool.
 * @type {(names: string[], most?: number) => string}
 */
export const some = (names, most = 5) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");

/** A spec's value, as one would type it. */
export const shownValue = (value) =>
  value == null ? "not set" : typeof value === "string" ? value : JSON.stringify(value);

/**
 * Whether every word of the filter is in the text.
 * @type {(filter: string) => (text: string) => boolean}
 */
export function matcher(filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}
