// Chats in the browser's localStorage, one to a key.
"use strict";

const CHAT_PREFIX = "everlite.chat.";
const TITLE_LENGTH = 60;

// Null if the browser refuses, as it does when storage is turned off, or if what it holds is not JSON.
function attempt(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

function newChatKey() {
  return CHAT_PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("-");
}

class Chat {
  turns = []; // see newTurn
  draft = "";
  model = "";
  cache = null; // {held, context, evictions}, as of the last token
  forgotten = { tokens: 0, isStale: false };
  time = 0; // of the last save
  #stored; // what this tab last read or wrote under the key

  constructor(key = newChatKey()) {
    this.key = key;
    this.#stored = attempt(() => localStorage.getItem(key));
    const fields = attempt(() => JSON.parse(this.#stored));
    if (Array.isArray(fields?.turns)) Object.assign(this, fields, { key });
  }

  // The latest first.
  static all() {
    const keys = attempt(() => Object.keys(localStorage)) ?? [];
    const chats = keys.filter((key) => key.startsWith(CHAT_PREFIX)).map((key) => new Chat(key));
    return chats.sort((a, b) => b.time - a.time);
  }

  get title() {
    return (this.turns[0]?.text ?? this.draft).trim().slice(0, TITLE_LENGTH) || "Empty chat";
  }

  // Never overwrites what another tab wrote: this tab's chat then goes on under a new key. False if it is not saved.
  save() {
    const isEmpty = !this.turns.length && !this.draft;
    try {
      if (localStorage.getItem(this.key) !== this.#stored) {
        this.key = newChatKey();
        this.#stored = null;
      }
      this.time = Date.now();
      if (isEmpty) localStorage.removeItem(this.key);
      else localStorage.setItem(this.key, JSON.stringify(this));
      this.#stored = localStorage.getItem(this.key);
      return true;
    } catch {
      return isEmpty;
    }
  }
}

// A message and its answer. `ending` and `cause` start as what is true if the page closes before the answer ends.
function newTurn(text) {
  return {
    text,
    isSent: false, // the model has begun to answer. Only such turns are part of later requests
    reasoning: "",
    answer: "",
    ending: "broken", // or "stopped" by the user, or the server's finish_reason
    cause: "the page was closed or reloaded",
    memory: { user: "", assistant: "" }, // "gone" or "cut" once the model has forgotten all or part
  };
}
