// What the page does, from a file or the microphone to a transcript.

import * as api from "./api.js";
import { chosen, languageCode, offer } from "./choices.js";
import { $, clock } from "./dom.js";
import { Live } from "./live.js";
import { Microphone } from "./microphone.js";
import { clearSummary, offerDownload, showSummary } from "./summary.js";
import { Transcript } from "./transcript.js";

const player = $("player");
const transcript = new Transcript($("transcript"), player);
/** "idle", "waiting" for the microphone, "recording" or "transcribing". */
let state = "idle";
let file = null;
/** Whether `file` is a recording that has been neither transcribed nor saved, and so exists only here. */
let isUnsaved = false;
let wantsKey = false;

function enter(next) {
  state = next;
  $("choose").disabled = $("record").disabled = $("choices").disabled = state !== "idle";
  $("stop").hidden = $("level").hidden = state !== "recording";
  $("cancel").hidden = $("progress").hidden = state !== "transcribing";
  $("playback").hidden = !file;
  $("again").hidden = true;
}

function complain(message = "", retry = null) {
  $("problem").hidden = !message;
  $("error").textContent = message;
  $("retry").hidden = !retry;
  $("retry").onclick = retry;
}

function fail(error, retry) {
  if (!(error instanceof api.KeyError)) return complain(error.message, retry);
  complain(error.message);
  $("unlock").hidden = false;
  $("start").hidden = true;
  $("key").focus();
}

/** Without a fraction, the bar only shows that work is going on. */
function report(text, fraction = NaN) {
  $("status").textContent = text;
  if (Number.isFinite(fraction)) $("progress").value = fraction;
  else $("progress").removeAttribute("value");
}

async function connect() {
  try {
    offer(await api.listModels());
  } catch (error) {
    return fail(error, connect);
  }
  complain();
  $("unlock").hidden = true;
  $("start").hidden = false;
  if (wantsKey) transcribe();
}

function begin(name) {
  complain();
  clearSummary();
  transcript.clear();
  offerDownload("wav");
  $("name").textContent = $("name").title = name;
  $("result").hidden = false;
}

function load(next) {
  file = next;
  URL.revokeObjectURL(player.src);
  if (file) player.src = URL.createObjectURL(file);
  else player.removeAttribute("src");
  player.load();
  showPlayable(true);
}

function showPlayable(isPlayable) {
  player.hidden = $("how").hidden = !isPlayable;
  $("unplayable").hidden = isPlayable;
}

function mayReplace() {
  if (state !== "idle" || $("start").hidden) return false;
  isUnsaved &&= !confirm("Your recording has not been transcribed or saved. Discard it?");
  return !isUnsaved;
}

function open(given) {
  if (!given || !mayReplace()) return;
  begin(given.name);
  load(given);
  transcribe();
}

async function transcribe() {
  const cancel = new AbortController();
  const start = performance.now();
  $("cancel").onclick = () => cancel.abort();
  wantsKey = false;
  complain();
  clearSummary();
  transcript.clearTimed();
  enter("transcribing");
  report("Uploading…");
  try {
    const done = await api.transcribe(file, chosen(), {
      signal: cancel.signal,
      onUpload: (sent) => (sent < 1 ? report(`Uploading… ${Math.floor(sent * 100)}%`, sent) : report("Transcribing…")),
      onDelta(delta) {
        // The player's duration is missing for some formats, and a guess for others.
        const isKnown = Number.isFinite(player.duration) && player.duration > delta.until - 1;
        const total = isKnown ? ` of ${clock(player.duration)}` : "";
        transcript.add(delta);
        report(`Transcribing… ${clock(delta.until)}${total}`, isKnown ? delta.until / player.duration : NaN);
      },
    });
    isUnsaved = false;
    complain();
    $("transcript").lang = languageCode(done.language);
    showSummary(file.name, done, performance.now() - start);
    enter("idle");
  } catch (error) {
    enter("idle");
    wantsKey = error instanceof api.KeyError;
    report(cancel.signal.aborted ? "Cancelled." : "Not finished.");
    if (cancel.signal.aborted) $("again").hidden = false;
    else fail(error, transcribe);
  }
}

async function record() {
  if (!mayReplace()) return;
  const microphone = new Microphone();
  enter("waiting");
  player.pause();
  try {
    await microphone.start();
  } catch (error) {
    enter("idle");
    return complain(error.message);
  }
  begin("Recording");
  load(null);
  enter("recording");
  report("Listening…");
  $("stop").focus();

  const live = new Live(chosen(), microphone.rate, transcript.addDraft.bind(transcript), (reason) =>
    complain(`Live text has stopped. ${reason} The recording goes on, and all of it is transcribed when you stop.`),
  );
  microphone.onSamples = (samples) => {
    $("level").value = Math.sqrt(Math.max(...samples) / 0x7fff) || 0;
    $("name").textContent = `Recording ${clock(microphone.seconds)}`;
    live.append(samples);
  };
  microphone.onEnded = $("stop").onclick = async () => {
    if (state !== "recording") return;
    enter("waiting");
    live.close();
    load(await microphone.stop());
    isUnsaved = true;
    $("name").textContent = "Recording";
    offerDownload("wav", file.name, file);
    transcribe();
  };
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  api.setKey($("key").value);
  $("key").value = "";
  connect();
};
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  open($("file").files[0]);
  $("file").value = ""; // Or the same file could not be chosen twice.
};
$("record").onclick = record;
$("again").onclick = transcribe;
$("choices").onchange = () => ($("again").hidden = !file);
$("save-wav").onclick = () => {
  isUnsaved = false;
};
player.onerror = () => showPlayable(false);

document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", state === "idle");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const { files } = event.dataTransfer;
  if (!files.length) return;
  if (state !== "idle") complain("One recording at a time. Stop or cancel this one first.");
  else if (files.length > 1) complain("Drop one file at a time. For many, use the command rayscribe transcribe.");
  else open(files[0]);
};
onbeforeunload = (event) => {
  if (state === "recording" || isUnsaved) event.preventDefault();
};

connect();
