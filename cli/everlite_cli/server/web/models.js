// Keeps the list of models, the key and the notice about the server up to date.
"use strict";

const RECONNECT_MS = 2000;
const KEY_PAUSE_MS = 300; // in typing, before a key is tried
const KEY_ITEM = "everlite.key";

let refreshTimer = 0;
let refreshes = 0;

function refreshModelsIn(milliseconds) {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(refreshModels, milliseconds);
}

// Only a server that is down is asked again and again, since one that is up logs each request.
function showProblem(error) {
  following(() => {
    $("problem").textContent = error.message;
    if (error instanceof NoKey) $("key").hidden = false;
  });
  if (!(error instanceof NoKey)) refreshModelsIn(RECONNECT_MS);
}

function chooseModel(name) {
  if ([...$("model").options].some(({ value }) => value === name)) $("model").value = name;
}

function showModels(names) {
  clearTimeout(refreshTimer);
  const chosen = $("model").value || chat.model;
  updateChildren($("model"), names.map((name) => new Option(name, name)));
  chooseModel(chosen);
  $("problem").textContent = names.length ? "" : "This server has no text model.";
}

async function refreshModels() {
  const number = ++refreshes; // a slow refusal of an earlier key must not outlast the right one
  try {
    const names = await fetchTextModels();
    if (number === refreshes) showModels(names);
  } catch (error) {
    if (number === refreshes) showProblem(error);
  }
}

$("key").value = attempt(() => sessionStorage.getItem(KEY_ITEM)) ?? "";
$("key").oninput = () => {
  attempt(() => sessionStorage.setItem(KEY_ITEM, $("key").value));
  refreshModelsIn(KEY_PAUSE_MS);
};
$("model").onfocus = refreshModels;
addEventListener("focus", refreshModels);
