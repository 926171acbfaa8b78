// Markdown within a paragraph: code, emphasis and links. It takes one pass, and what does not match stays as written.
"use strict";

const MAX_OPENERS = 16; // bounds both the search for an opener and the depth of the elements
const MAX_LINK_LENGTH = 2048;
const INLINE_MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<https?:\/\/[^\s<>]+>|https?:\/\/[^\s<>[\]`*"]+/g;
const LINK_TARGET = /^\(((?:[^\s()]|\([^\s()]*\))+)(?: "[^"]*")?\)/;
const SAFE_ADDRESS = /^(https?:\/\/|mailto:)/i;
const SPACE = /\s/;
const PUNCTUATION = /[\p{P}\p{S}]/u;

function link(address, children) {
  const made = element("a", children, { href: address, title: address, target: "_blank", rel: "noopener noreferrer" });
  for (const inner of made.querySelectorAll("a")) inner.replaceWith(inner.textContent);
  return made;
}

// CommonMark's rule for whether a run of * or _ leans on the character at one of its sides.
function flanks(inside, outside) {
  if (SPACE.test(inside)) return false;
  return !PUNCTUATION.test(inside) || SPACE.test(outside) || PUNCTUATION.test(outside);
}

class Inlines {
  nodes = []; // strings and elements
  #openers = []; // {mark, index}: nodes[index] is the mark's own text, for as long as nothing closes it
  #backticks = new Map(); // for each length of run, where such runs start, the last first
  #text;

  constructor(text) {
    this.#text = text;
    for (const run of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run[0].length)) this.#backticks.set(run[0].length, []);
      this.#backticks.get(run[0].length).push(run.index);
    }
    let position = 0;
    while (true) {
      INLINE_MARK.lastIndex = position;
      const match = INLINE_MARK.exec(text);
      this.nodes.push(text.slice(position, match?.index));
      if (!match) break;
      const end = match.index + match[0].length;
      position = this.#read(match[0], end) ?? end;
    }
  }

  // Returns where to go on from, if it took more than the mark.
  #read(mark, end) {
    if (mark[0] === "\\") this.nodes.push(mark[1]);
    else if (mark[0] === "`") return this.#code(mark, end);
    else if (mark === "]") return this.#link(end);
    else if (mark.endsWith("[")) this.#open("[", mark);
    else if (mark[0] === "<") this.nodes.push(link(mark.slice(1, -1), [mark.slice(1, -1)]));
    else if (mark[0] === "h") this.#bareAddress(mark);
    else this.#emphasis(mark, end);
  }

  #open(mark, text) {
    this.#openers.push({ mark, index: this.nodes.length });
    this.nodes.push(text);
    if (this.#openers.length > MAX_OPENERS) this.#openers.shift();
  }

  #opener(mark) {
    return this.#openers.findLast((opener) => opener.mark === mark);
  }

  #takeAfter(opener) {
    this.#openers.length = this.#openers.indexOf(opener) + 1;
    return this.nodes.splice(opener.index + 1);
  }

  #code(mark, end) {
    const starts = this.#backticks.get(mark.length) ?? [];
    while (starts.at(-1) < end) starts.pop();
    if (!starts.length) {
      this.nodes.push(mark);
      return end;
    }
    let code = this.#text.slice(end, starts.at(-1));
    if (code.startsWith(" ") && code.endsWith(" ") && code.trim()) code = code.slice(1, -1);
    this.nodes.push(element("code", [code]));
    return starts.at(-1) + mark.length;
  }

  // An image becomes a link too, since showing it would call another server.
  #link(end) {
    const opener = this.#opener("[");
    const target = opener && LINK_TARGET.exec(this.#text.slice(end, end + MAX_LINK_LENGTH));
    if (!target || !SAFE_ADDRESS.test(target[1])) {
      this.#openers = this.#openers.filter((other) => other !== opener);
      this.nodes.push("]");
      return end;
    }
    const children = this.#takeAfter(opener);
    this.nodes[opener.index] = link(target[1], children.some(Boolean) ? children : [target[1]]);
    this.#openers = this.#openers.filter(({ mark }) => mark !== "[");
    return end + target[0].length;
  }

  #bareAddress(text) {
    const trailing = text.includes("(") ? ".,;:!?'" : ".,;:!?')";
    let length = text.length;
    while (trailing.includes(text[length - 1])) length--;
    const address = text.slice(0, length);
    this.nodes.push(link(address, [address]), text.slice(length));
  }

  #emphasis(run, end) {
    const mark = run[0];
    const before = this.#text[end - run.length - 1] ?? " ";
    const after = this.#text[end] ?? " ";
    const opens = flanks(after, before);
    const closes = flanks(before, after);
    const isInWord = opens && closes && !PUNCTUATION.test(before);
    if (run.length > 3 || (mark === "~" && run.length !== 2) || (mark === "_" && isInWord)) {
      this.nodes.push(run);
      return;
    }
    let left = run.length;
    while (closes && left && this.#opener(mark)) left -= this.#close(this.#opener(mark), left);
    if (opens && left) this.#open(mark, mark.repeat(left));
    else this.nodes.push(mark.repeat(left));
  }

  // Returns how many of the closing marks it used.
  #close(opener, available) {
    const used = Math.min(2, available, this.nodes[opener.index].length);
    const tag = opener.mark === "~" ? "s" : ["em", "strong"][used - 1];
    const children = this.#takeAfter(opener);
    this.nodes.push(element(tag, children));
    this.nodes[opener.index] = this.nodes[opener.index].slice(used);
    if (!this.nodes[opener.index]) this.#openers.pop();
    return used;
  }
}

function inlines(text) {
  return new Inlines(text).nodes.filter(Boolean);
}
