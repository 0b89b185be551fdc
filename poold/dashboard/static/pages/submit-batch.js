// Uploads a file of requests, and starts its batch.

import { adminKey, named, request } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { may } from "../core/roles.js";
import { formDialog, report } from "../ui/dialogs.js";
import { field } from "../ui/widgets.js";

const CHAT = "/v1/chat/completions";
const ENDPOINTS = [CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses"];
const LONGEST_FIRST_LINE = 2 ** 24;
const POLL_MS = 300;
const EXAMPLE = `{"custom_id": "1", "method": "POST", "url": "/v1/embeddings", "body": {"model": "e5", "input": "Hi"}}`;

/** @type {(batch: { errors?: { data: { line?: number, message: string }[] } }) => string[]} */
export const problemsOf = (batch) =>
  batch.errors?.data.map(({ line, message }) => (line ? `Line ${line}: ${message}` : message)) ?? [];

export function submitDialog() {
  const chooser = h("input", { type: "file", required: true, autofocus: true });
  const key = h("input", { type: "password", autocomplete: "off" });

  async function send() {
    const batch = await submit(chooser.files[0], key.value.trim() || adminKey.get());
    if (batch.errors) {
      // A browser cannot read a chosen file again once it has been mended.
      chooser.value = "";
      throw new Error(["The file is refused, and no line has run.", ...problemsOf(batch)].join("\n"));
    }
    report(`${batch.id} is submitted, with ${plural(batch.request_counts.total, "line")}.`);
  }

  formDialog(
    { title: "Submit a batch", verb: "Submit", send },
    field("File", chooser, ["One request on each line, such as ", h("code", {}, EXAMPLE)]),
    // Nobody else could open another key's batch here.
    may("admin") && field("API key", key, "The batch counts as this key. By default, it is your own."),
  );
}

/**
 * Resolves with the batch once its file has been checked.
 * @param {File} file
 * @param {string | null} key
 */
async function submit(file, key) {
  /** @type {(method: string, path: string, body?: object) => Promise<any>} */
  const call = async (method, path, body) => (await request(method, `v1/${path}`, { body, key })).json();
  const [endpoint, form] = [await endpointOf(file), new FormData()];
  form.append("purpose", "batch");
  form.append("file", file);
  const { id } = await call("POST", "files", form);
  try {
    let batch = await call("POST", "batches", { input_file_id: id, endpoint });
    while (batch.status === "validating") {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      batch = await call("GET", named`batches/${batch.id}`);
    }
    return batch;
  } finally {
    // A batch keeps its own input, and the page could not remove the upload later.
    call("DELETE", named`files/${id}`).catch(() => {});
  }
}

/**
 * The url of the first line. If there is none, the pool's check of the file says what is wrong with it.
 * @param {File} file
 */
async function endpointOf(file) {
  const start = await file
    .slice(0, LONGEST_FIRST_LINE)
    .text()
    .catch(() => Promise.reject(new Error(`${file.name} cannot be read, or has changed. Choose it again.`)));
  try {
    const { url } = JSON.parse(start.match(/\{[^\n]*/)[0]);
    return ENDPOINTS.includes(url) ? url : CHAT;
  } catch {
    return CHAT;
  }
}
