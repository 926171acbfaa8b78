// Markdown's blocks, as DOM nodes. A line is read once for each level of nesting, so the time is linear.
"use strict";

const MAX_NESTING = 8; // of lists and quotes; deeper ones stay as written
const TAB_WIDTH = 4;
const CODE_INDENT = 4;
const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) /;
const UNDERLINE = /^ {0,3}(=+|-+) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;

function isBlank(line) {
  return !line.trim();
}

function isRule(line) {
  return /^(---+|\*\*\*+|___+)$/.test(line.replaceAll(" ", ""));
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB_WIDTH)).length;
}

function unindent(line, columns) {
  let start = 0;
  for (; columns > 0 && (line[start] === " " || line[start] === "\t"); start++) {
    columns -= line[start] === "\t" ? TAB_WIDTH : 1;
  }
  return line.slice(start);
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (!cells[0]) cells.shift();
  if (!cells.at(-1)) cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function codeBlock(lines) {
  return element("pre", [element("code", [lines.join("\n")])]);
}

class Blocks {
  nodes = [];
  #position = 0;
  #lines;
  #depth;

  constructor(lines, depth) {
    this.#lines = lines;
    this.#depth = depth;
    while (this.#position < lines.length) {
      if (isBlank(this.#line)) this.#position++;
      else this.nodes.push(this.#block());
    }
  }

  get #line() {
    return this.#lines[this.#position] ?? "";
  }

  #take() {
    return this.#lines[this.#position++];
  }

  #takeWhile(belongs) {
    const taken = [];
    while (this.#position < this.#lines.length && belongs(this.#line)) taken.push(this.#take());
    return taken;
  }

  #block() {
    const line = this.#line;
    if (indentOf(line) >= CODE_INDENT) return this.#indentedCode();
    if (FENCE.test(line)) return this.#fencedCode();
    if (HEADING.test(line)) return this.#heading();
    if (isRule(line)) return this.#rule();
    if (QUOTE.test(line) && this.#depth < MAX_NESTING) return this.#quote();
    if (ITEM.test(line) && this.#depth < MAX_NESTING) return this.#list();
    if (this.#atTable()) return this.#table();
    return this.#paragraph();
  }

  #atText() {
    const line = this.#line;
    const startsBlock = [FENCE, HEADING, QUOTE, ITEM].some((start) => start.test(line));
    return !(startsBlock || isBlank(line) || isRule(line) || this.#atTable());
  }

  #atTable() {
    const below = this.#lines[this.#position + 1] ?? "";
    if (!this.#line.includes("|") || !below.includes("|")) return false;
    const cells = cellsOf(below);
    return cells.length > 0 && cells.every((cell) => /^:?-+:?$/.test(cell));
  }

  #nested(tag, lines) {
    return element(tag, new Blocks(lines, this.#depth + 1).nodes);
  }

  #indentedCode() {
    const lines = this.#takeWhile((line) => isBlank(line) || indentOf(line) >= CODE_INDENT);
    while (isBlank(lines.at(-1))) lines.pop();
    return codeBlock(lines.map((line) => unindent(line, CODE_INDENT)));
  }

  // One that is still open runs to the end, as it does while an answer is being written.
  #fencedCode() {
    const opening = this.#take();
    const fence = FENCE.exec(opening)[1];
    const indent = indentOf(opening);
    const closes = (line) => /^ {0,3}(`+|~+)\s*$/.test(line) && line.trim().startsWith(fence);
    const lines = this.#takeWhile((line) => !closes(line));
    this.#take();
    return codeBlock(lines.map((line) => unindent(line, indent)));
  }

  #heading() {
    const line = this.#take();
    const [start, hashes] = HEADING.exec(line);
    return element(`h${hashes.length}`, inlines(line.slice(start.length).trim()));
  }

  #rule() {
    this.#take();
    return element("hr");
  }

  #quote() {
    const lines = this.#takeWhile((line) => QUOTE.test(line));
    return this.#nested("blockquote", lines.map((line) => line.replace(QUOTE, "")));
  }

  #list() {
    const start = ITEM.exec(this.#line)[1];
    const list = start ? element("ol", [], { start }) : element("ul");
    const isSibling = (line) => ITEM.test(line) && !isRule(line) && Boolean(ITEM.exec(line)[1]) === Boolean(start);
    while (isSibling(this.#line)) list.append(this.#item());
    return list;
  }

  // Two spaces put a line inside an item even under "1. ", since models write them so.
  #item() {
    const first = this.#take();
    const width = ITEM.exec(first)[0].length;
    const inside = indentOf(first) + 2;
    const lines = [first.slice(width)];
    while (this.#position < this.#lines.length) {
      const goesOn = !isBlank(lines.at(-1)) && this.#atText();
      if (!goesOn && !isBlank(this.#line) && indentOf(this.#line) < inside) break;
      lines.push(unindent(this.#take(), width));
    }
    return this.#nested("li", lines);
  }

  #table() {
    const head = this.#take();
    const alignments = cellsOf(this.#take()).map((cell) => {
      if (!cell.endsWith(":")) return "left";
      return cell.startsWith(":") ? "center" : "right";
    });
    const row = (tag, line) => {
      const cells = cellsOf(line).map((cell, index) => element(tag, inlines(cell), { align: alignments[index] ?? "" }));
      return element("tr", cells);
    };
    const body = this.#takeWhile((line) => line.includes("|")).map((line) => row("td", line));
    return element("table", [element("thead", [row("th", head)]), element("tbody", body)]);
  }

  #paragraph() {
    const lines = [this.#take(), ...this.#takeWhile((line) => this.#atText() && !UNDERLINE.test(line))];
    let tag = "p";
    if (UNDERLINE.test(this.#line)) tag = this.#take().includes("=") ? "h1" : "h2";
    return element(tag, inlines(lines.join("\n").trim()));
  }
}

function markdown(text) {
  return new Blocks(text.split(/\r?\n/), 0).nodes;
}
