// Sends messages, and saves the open chat whenever it changes.
"use strict";

const SAVE_EVERY_MS = 1000; // while an answer is being written
const OPEN_CHAT_ITEM = "everlite.open"; // in sessionStorage, so each tab reloads its own chat

let chat = null;
let running = null; // {turn, controller}, while a request is open
let isSaved = true;

function listChats() {
  attempt(() => sessionStorage.setItem(OPEN_CHAT_ITEM, chat.key));
  const others = Chat.all().filter(({ key }) => key !== chat.key);
  updateChildren($("chats"), [chat, ...others].map(({ title, key }) => new Option(title, key)));
  $("chats").value = chat.key;
}

function save() {
  const key = chat.key;
  isSaved = chat.save();
  $("unsaved").hidden = isSaved;
  if (chat.key !== key) listChats();
}

function actionsFor(turn) {
  if (running) return {};
  if (!turn.isSent) return { Retry: retry, Edit: edit };
  const isUnfinished = turn.ending === "broken" || turn.ending === "stopped";
  return isUnfinished && turn === chat.turns.at(-1) ? { Retry: retry } : {};
}

function draw(turns = chat.turns) {
  following(() => {
    for (const turn of turns) viewOf(turn).draw(turn === running?.turn, actionsFor(turn));
    drawGauges(chat);
    $("send").textContent = running ? "Stop" : "Send";
  });
}

function drawAfresh() {
  $("text").value = chat.draft;
  showTurns(chat.turns);
  listChats();
  draw();
  scrollToEnd();
}

function stop() {
  if (!running) return;
  const { turn, controller } = running;
  running = null;
  controller.abort();
  if (turn.ending === "broken") Object.assign(turn, { ending: "stopped", cause: "you stopped it" });
  save();
  draw();
}

// The server's indices count messages, two to a turn.
function markForgotten(turns, { tokens, messages, cut }) {
  const marks = new Map([...cut.map((index) => [index, "cut"]), ...messages.map((index) => [index, "gone"])]);
  turns.forEach((turn, index) => {
    turn.memory = { user: marks.get(2 * index) ?? "", assistant: marks.get(2 * index + 1) ?? "" };
  });
  chat.forgotten = { tokens, isStale: false };
}

function accept(chunk, turns) {
  const turn = turns.at(-1);
  const { delta, finish_reason: ending } = chunk.choices[0];
  turn.reasoning += delta.reasoning_content ?? "";
  turn.answer += delta.content ?? "";
  turn.isSent ||= Boolean(turn.reasoning || turn.answer || ending);
  if (ending) Object.assign(turn, { ending, cause: "" });
  chat.cache = chunk.cache;
  chat.forgotten.isStale = chunk.cache.evictions > 0;
  if (chunk.forgotten) markForgotten(turns, chunk.forgotten);
}

async function readAnswer(turn, signal) {
  showModels(await fetchTextModels(signal)); // the server may have restarted with others
  signal.throwIfAborted();
  chat.model = $("model").value;
  const turns = [...chat.turns.filter(({ isSent }) => isSent), turn];
  const messages = turns.flatMap(({ text, answer }) => [
    { role: "user", content: text },
    { role: "assistant", content: answer },
  ]);
  let tokens = 0; // after the first
  let start = 0;
  let frame = 0;
  for await (const chunk of fetchAnswer(chat.model, messages.slice(0, -1), signal)) {
    signal.throwIfAborted();
    accept(chunk, turns);
    if (start) tokens++;
    if (tokens > chunk.cache.held) turn.memory.assistant = "cut"; // the server tells only of the request's messages
    start ||= performance.now();
    const seconds = (performance.now() - start) / 1000;
    if (seconds && tokens) $("rate").textContent = `${Math.round(tokens / seconds)} tokens/s`;
    if (Date.now() - chat.time > SAVE_EVERY_MS) save();
    // Once a frame rather than once a token: laying out a long answer takes longer than writing a token.
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      if (running?.turn === turn) draw([turn]);
    });
  }
}

async function send(text) {
  const turn = newTurn(text);
  const controller = new AbortController();
  running = { turn, controller };
  chat.turns.push(turn);
  save();
  drawAfresh();
  try {
    await readAnswer(turn, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) return; // stop has ended the turn, and another chat may be open by now
    turn.cause = error instanceof NoAccess ? "" : error.message;
    if (error instanceof NoAccess) showProblem(error);
    else refreshModels();
  }
  if (controller.signal.aborted) return;
  running = null;
  save();
  draw();
}

function sendDraft() {
  const text = $("text").value;
  if (running || !text.trim()) return;
  chat.draft = "";
  send(text);
}

// It moves to the end, which is where the model will see it.
function retry(turn) {
  chat.turns = chat.turns.filter((other) => other !== turn);
  send(turn.text);
}

function edit(turn) {
  chat.turns = chat.turns.filter((other) => other !== turn);
  chat.draft = [turn.text, chat.draft].filter(Boolean).join("\n\n");
  save();
  drawAfresh();
}

function openChat(opened) {
  chat = opened;
  isSaved = true;
  $("unsaved").hidden = true;
  $("rate").textContent = "";
  chooseModel(chat.model);
  drawAfresh();
}

function switchTo(key) {
  stop();
  if (!isSaved) save();
  if (isSaved || confirm("This chat could not be saved. Leave it, and lose it?")) openChat(new Chat(key));
  else listChats();
}

function deleteChat() {
  if (!confirm(`Delete "${chat.title}"?`)) return;
  stop();
  chat.turns = [];
  chat.draft = "";
  save();
  openChat(new Chat());
}

$("send").onclick = onSingleClick(() => (running ? stop() : sendDraft()));
$("clear").onclick = onSingleClick(() => switchTo(newChatKey()));
$("delete").onclick = onSingleClick(deleteChat);
$("chats").onfocus = listChats;
$("chats").onchange = () => switchTo($("chats").value);
$("model").onchange = () => {
  chat.model = $("model").value;
  save();
};
$("text").oninput = () => {
  chat.draft = $("text").value;
  save();
};
$("text").onkeydown = (event) => {
  const isComposing = event.isComposing || event.keyCode === 229; // Safari ends a composition before its Enter
  const isOnScreen = matchMedia("(pointer: coarse)").matches; // such a keyboard has no Shift+Enter
  if (event.key !== "Enter" || event.shiftKey || isComposing || isOnScreen) return;
  event.preventDefault();
  sendDraft();
};
addEventListener("pagehide", () => {
  if (running) save();
});
addEventListener("beforeunload", (event) => {
  if (!isSaved) event.preventDefault();
});
// Tells of other tabs' writes only.
addEventListener("storage", ({ key, newValue }) => {
  const madeRoom = newValue === null && !isSaved;
  const replacedDraft = newValue !== null && key === chat.key && chat.draft;
  if (madeRoom || replacedDraft) save();
});

openChat(new Chat(attempt(() => sessionStorage.getItem(OPEN_CHAT_ITEM)) ?? newChatKey()));
refreshModels();
