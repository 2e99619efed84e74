// The model and the language.

import { $ } from "./dom.js";

const DEFAULT_MODEL = "whisper-1";
const names = new Intl.DisplayNames("en", { type: "language" });
let models = [];

const chosenModel = () => models.find(({ id }) => id === $("model").value);

/** The server lists a model under its checkpoint's name and its short name. One is enough. */
export function offer(listed) {
  const before = $("model").value || DEFAULT_MODEL;
  const hasShortName = ({ root }) => listed.some((other) => other.root === root && other.id !== root);
  models = listed.filter((model) => model.id !== model.root || !hasShortName(model));
  const label = ({ id, root }) => (id === DEFAULT_MODEL ? root.split("/").findLast(Boolean) : id);
  $("model").replaceChildren(...models.map((model) => new Option(label(model), model.id, false, model.id === before)));
  offerLanguages();
}

function offerLanguages() {
  const { options, languages } = chosenModel();
  const codes = options.includes("language") && languages.length > 1 ? languages : [];
  const before = $("language").value;
  const choices = codes.map((code) => new Option(names.of(code), code, false, code === before));
  choices.sort((a, b) => a.text.localeCompare(b.text));
  $("language").replaceChildren(new Option("Detect", ""), ...choices);
  $("language-choice").hidden = !codes.length;
}

export const chosen = () => ({ model: $("model").value, language: $("language").value });

/** A transcript names its language, and the browser needs a code to choose fonts by. */
export const languageCode = (name) => chosenModel().languages.find((code) => names.of(code).toLowerCase() === name) ?? "";

$("model").onchange = offerLanguages;
