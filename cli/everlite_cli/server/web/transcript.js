// Draws a chat's turns and gauges.
"use strict";

const FOLLOW_PIXELS = 40; // a reader this near the end stays at the end
const MEMORY_NOTES = { gone: "Gone from the model's memory", cut: "Partly gone from the model's memory" };

function statusOf(turn, isRunning) {
  if (isRunning) return turn.isSent ? "" : "Waiting for the model…";
  if (!turn.isSent) return turn.cause ? `Not sent: ${turn.cause}` : "Not sent";
  if (turn.ending === "broken") return `The answer broke off: ${turn.cause}`;
  if (turn.ending === "stopped") return "Stopped";
  if (turn.ending === "length") return "The token limit cut this answer short. The server's -n flag sets it.";
  return turn.answer.trim() ? "" : "The model's answer was empty.";
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

class TurnView {
  #user = element("div", [], { dir: "auto" });
  #userNote = element("div", [], { className: "note" });
  #reasoning = element("div", [], { className: "reasoning", dir: "auto" });
  #answer = element("div", [], { dir: "auto" });
  #answerNote = element("div", [], { className: "note" });
  #status = element("div", [], { className: "note status" });
  #rendered = ""; // the Markdown that #answer shows
  #turn;
  root = element("div", [this.#user, this.#userNote, this.#reasoning, this.#answer, this.#answerNote, this.#status]);

  constructor(turn) {
    this.#turn = turn;
    this.#user.textContent = turn.text;
  }

  // `actions` has a function of the turn for each button's label.
  draw(isRunning, actions) {
    const turn = this.#turn;
    this.root.className = turn.isSent || isRunning ? "turn" : "turn unsent";
    this.root.ariaBusy = isRunning;
    this.#user.className = `user ${turn.memory.user}`;
    this.#userNote.textContent = MEMORY_NOTES[turn.memory.user] ?? "";
    this.#reasoning.hidden = !turn.reasoning.trim();
    updateChildren(this.#reasoning, [new Text(turn.reasoning.trim())]);
    this.#answer.hidden = !turn.answer.trim();
    this.#answer.className = `assistant ${turn.memory.assistant}`;
    if (turn.answer !== this.#rendered) updateChildren(this.#answer, markdown(turn.answer));
    this.#rendered = turn.answer;
    this.#answerNote.textContent = MEMORY_NOTES[turn.memory.assistant] ?? "";
    this.#status.textContent = statusOf(turn, isRunning);
    for (const [label, act] of Object.entries(actions)) {
      this.#status.append(element("button", [label], { onclick: onSingleClick(() => act(turn)) }));
    }
  }
}

const views = new WeakMap(); // of turns

function viewOf(turn) {
  if (!views.has(turn)) views.set(turn, new TurnView(turn));
  return views.get(turn);
}

function showTurns(turns) {
  $("log").replaceChildren(...turns.map((turn) => viewOf(turn).root));
}

function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
}

function following(change) {
  const log = $("log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  change();
  if (wasAtEnd) scrollToEnd();
}

function drawGauges({ cache, forgotten }) {
  $("fill").value = cache ? cache.held / cache.context : 0;
  $("cache").textContent = "cache empty";
  if (cache) $("cache").textContent = `cache ${cache.held} / ${cache.context}, ${counted(cache.evictions, "eviction")}`;
  let summary = "";
  if (forgotten.tokens) summary = `The model has forgotten ${counted(forgotten.tokens, "token")} of this chat.`;
  if (forgotten.isStale) summary = "More may be forgotten than is marked, until an answer ends.";
  $("forgotten").textContent = summary;
}
