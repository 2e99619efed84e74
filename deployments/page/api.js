// Calls to the server. Whatever goes wrong is thrown as an error whose message can be shown.

const UNREACHABLE = "The server cannot be reached. Check that it is running, and your connection.";
const CUT_OFF = "The connection was lost before the transcript was finished.";

let key = "";
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {
  // With storage blocked, the key lasts as long as the page.
}

export function setKey(given) {
  key = given.trim();
  try {
    sessionStorage.setItem("key", key);
  } catch {
    // As above.
  }
}

export class KeyError extends Error {}

function refusal(request) {
  if (request.status === 401) return new KeyError(key && "The server did not accept that key.");
  let message;
  try {
    message = JSON.parse(request.responseText).error.message;
  } catch {
    // A proxy's answer.
    message = request.status === 413 ? "The file is too large." : `The server answered with status ${request.status}.`;
  }
  const wait = Number(request.getResponseHeader("Retry-After"));
  const busy = request.status === 429 ? "The server is busy. " : "";
  return new Error(busy + message + (wait ? ` Try again in ${wait} s.` : ""));
}

/** Not fetch, which cannot tell how far an upload is. `watch` may add listeners to the request. */
function send(method, path, body = null, watch = () => {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    let answered = false;
    request.open(method, path);
    if (key) request.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
    request.onreadystatechange = () => (answered ||= request.status === 200);
    request.onload = () => (request.status === 200 ? resolve(request.responseText) : reject(refusal(request)));
    request.onerror = () => reject(new Error(answered ? CUT_OFF : UNREACHABLE));
    request.onabort = () => reject(new DOMException("Cancelled.", "AbortError"));
    watch(request);
    request.send(body);
  });
}

export async function listModels() {
  return JSON.parse(await send("GET", "v1/models")).data;
}

/** Gives the stream's last event, which has every format. */
export async function transcribe(file, choices, { signal, onUpload, onDelta }) {
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("That cannot be read. It may be a folder, or a file that has been moved.");
  });
  signal.throwIfAborted();

  const form = new FormData();
  const fields = {
    ...choices,
    response_format: "verbose_json",
    "timestamp_granularities[]": "word",
    "include[]": "subtitles",
    stream: true,
    file,
  };
  for (const [name, value] of Object.entries(fields)) form.append(name, value);

  let last;
  let taken = 0;
  function read(text) {
    for (let end; (end = text.indexOf("\n\n", taken)) >= 0; taken = end + 2) {
      last = JSON.parse(text.slice(taken + "data: ".length, end));
      if (last.type === "transcript.text.delta") onDelta(last);
    }
  }
  const whole = await send("POST", "v1/audio/transcriptions", form, (request) => {
    signal.onabort = () => request.abort();
    request.upload.onprogress = (event) => request.status || onUpload(event.loaded / event.total);
    request.onprogress = () => request.status === 200 && read(request.responseText);
  });
  read(whole);
  if (last?.type !== "transcript.text.done") throw new Error(last?.error?.message ?? CUT_OFF);
  return last;
}

export function openRealtime(model) {
  const url = new URL("v1/realtime", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  url.searchParams.set("model", model);
  // A subprotocol cannot hold characters such as / and =.
  const escaped = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${escaped}`] : ["realtime"]);
}
