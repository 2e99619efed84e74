// What a finished transcript comes with: downloads, and where the time went.

import { $, clock, element, span } from "./dom.js";

/** With no content, takes the download away. */
export function offerDownload(extension, name = "", content = null) {
  const link = $(`save-${extension}`);
  URL.revokeObjectURL(link.href);
  link.hidden = content === null;
  if (link.hidden) return;
  link.download = `${name.replace(/\.[^.]*$/, "") || "transcript"}.${extension}`;
  link.href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
}

export function clearSummary() {
  for (const extension of ["srt", "vtt", "txt"]) offerDownload(extension);
  $("timing").hidden = true;
}

export function showSummary(name, done, ms) {
  showTiming(done.timing);
  if (!done.text) {
    $("status").textContent = "No speech was found.";
    return;
  }
  const language = done.language !== "unknown" && done.language[0].toUpperCase() + done.language.slice(1);
  const speed = (done.duration * 1000) / ms;
  const facts = [language, `${clock(done.duration)} transcribed in ${span(ms)}`, speed >= 2 && `${Math.round(speed)}× real time`];
  $("status").textContent = facts.filter(Boolean).join(" · ");
  offerDownload("srt", name, done.srt);
  offerDownload("vtt", name, done.vtt);
  offerDownload("txt", name, `${done.text}\n`);
}

function showTiming(timing) {
  const total = timing.reduce((sum, { ms }) => sum + ms, 0) || 1;
  $("shares").replaceChildren();
  $("stages").replaceChildren();
  for (const { stage, ms, batch } of timing) {
    const share = element("div");
    const item = element("li", {}, `${stage} `, element("b", {}, span(ms)));
    if (batch > 1) item.append(element("span", { className: "hint" }, ` batch ${batch}`));
    share.style.flexGrow = (100 * ms) / total;
    share.dataset.stage = item.dataset.stage = stage;
    $("shares").append(share);
    $("stages").append(item);
  }
  $("timing").hidden = false;
}
