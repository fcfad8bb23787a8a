// Calls the gateway with the user's key. Paths are relative, so a proxy may add a prefix.

const KEY_ITEM = "octavo.key";
const CUT_OFF =
  "The upload was cut off. If the gateway is up, check the name, the owners and the quota.";

/** The key lasts until the tab is closed, and is sent only in the Authorization header. */
export const apiKey = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (key) => sessionStorage.setItem(KEY_ITEM, key),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

function headersFor(tenant) {
  const headers = {};
  if (apiKey.get()) headers.Authorization = `Bearer ${apiKey.get()}`;
  // A browser sends each character of a header as one byte, and the gateway reads UTF-8.
  if (tenant) headers["X-Octavo-Tenant"] = String.fromCharCode(...new TextEncoder().encode(tenant));
  return headers;
}

/** Makes the error for an answer. A 401 also fires "unauthorized" at the window. */
function refusal(status, text) {
  let message;
  try {
    message = JSON.parse(text).error.message;
  } catch {
    // A proxy's error page has no such field.
  }
  if (status === 401) dispatchEvent(new Event("unauthorized"));
  return new ApiError(status, message ?? `The server answered with status ${status}.`);
}

/** Returns the Response of a call that succeeded. A call with a body is a POST by default. */
export async function send(path, { method, body, tenant, signal } = {}) {
  const headers = headersFor(tenant);
  if (body) headers["Content-Type"] = "application/json";
  method ??= body ? "POST" : "GET";
  let response;
  try {
    const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
    response = await fetch(path, options);
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(0, "The gateway does not answer.");
  }
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

export async function call(path, options) {
  return (await send(path, options)).json();
}

/** Yields the chunks of a streamed answer, and throws if it fails or is cut short. */
export async function* stream(path, options) {
  const reader = (await send(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(500, chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError(0, "The answer was cut short.");
}

/** Posts a form, and reports the share that has been sent. Only XMLHttpRequest can tell that. */
export function postForm(path, form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", path);
    for (const [name, value] of Object.entries(headersFor())) request.setRequestHeader(name, value);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => {
      if (request.status === 200) resolve(request.responseText);
      else reject(refusal(request.status, request.responseText));
    };
    // A browser reads no answer until it has sent all, so an early refusal can end up here.
    request.onerror = () => reject(new ApiError(0, CUT_OFF));
    request.onabort = () => reject(signal.reason);
    signal.onabort = () => request.abort();
    request.send(form);
  }).then(JSON.parse);
}

export function adapterPath(name) {
  return `v1/adapters/${name.split("/").map(encodeURIComponent).join("/")}`;
}
