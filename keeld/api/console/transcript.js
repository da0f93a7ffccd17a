// Draws a session's log, frame by frame.

import { decisionCard } from "./decision.js";
import { badge, exact, h, quiet, show } from "./dom.js";
import { markdown } from "./markdown.js";

const folded = (title, ...content) =>
  h("details", { class: "card" }, h("summary", {}, title), content);

export class Transcript {
  #past = h("div", { class: "stack" });
  #draft = h("div", { class: "draft" });
  #pieces = { "assistant.delta": "", "thinking.delta": "" };
  #drawing = 0;
  #cards = new Map(); // tool calls and decisions, by id
  #retry;
  unfinished = new Set(); // the seqs of inputs
  element = h("div", { class: "stack", role: "log" }, this.#past, this.#draft);

  constructor(retry) {
    this.#retry = retry;
  }

  add(kind, payload, seq) {
    if (kind === "partial") return this.#piece(payload);
    if (kind.startsWith("decision.")) return this.#card(payload.decisionId, decisionCard(payload));
    switch (kind) {
      case "user.message":
        this.unfinished.add(seq);
        return this.#past.append(h("article", { class: "said verbatim" },
          payload.delivery === "guide" && [badge("guide"), " "],
          payload.text,
          payload.files?.map(({ fileId, name }) =>
            h("a", { class: "file", href: `/v1/files/${fileId}`, target: "_blank" }, name || "file"))));
      case "assistant.message":
        this.#piece({ type: "reset" });
        return payload.content.forEach((block) => this.#block(block));
      case "tool.result":
        return this.#result(payload);
      case "compaction":
        return this.#past.append(folded("Earlier messages were summed up", markdown(payload.summary)));
      case "external.event":
        return this.#external(payload);
      case "run.finished":
        return this.#finish(payload);
    }
  }

  #card(id, element) {
    const earlier = this.#cards.get(id);
    if (earlier) earlier.replaceWith(element);
    else this.#past.append(element);
    this.#cards.set(id, element);
  }

  #block(block) {
    if (block.type === "text") {
      this.#past.append(h("article", { class: "reply" }, markdown(block.text)));
    } else if (block.type === "thinking" && block.thinking) {
      this.#past.append(folded("Thinking", markdown(block.thinking)));
    } else if (block.type === "toolCall") {
      this.#card(block.id, folded([h("code", {}, block.name), " ", badge("pending")], exact(block.arguments)));
    }
  }

  #result({ toolCallId, content, isError }) {
    const card = this.#cards.get(toolCallId);
    card?.querySelector(".badge").replaceWith(badge(isError ? "failed" : "done"));
    card?.append(h("pre", {}, content.map((block) => block.text ?? "[image]").join("\n")));
  }

  #external({ direction, type, data }) {
    this.#past.append(folded(`${direction === "send" ? "To" : "From"} the agent: ${type}`, exact(data ?? null)));
  }

  #finish({ inputSeqs, status, error, tokens, durationMs }) {
    this.#piece({ type: "reset" });
    inputSeqs.forEach((seq) => this.unfinished.delete(seq));
    this.#past.append(h("p", { class: "ending quiet" },
      status !== "done" && [badge(status), " ", error, " "],
      `${tokens.total.toLocaleString()} tokens · ${(durationMs / 1000).toFixed(1)} s `,
      inputSeqs.length > 0 && h("button", { class: "link", onclick: this.#retry(inputSeqs[0]) }, "Retry")));
  }

  #piece({ type, delta = "" }) {
    const pieces = this.#pieces;
    if (type === "reset") {
      for (const key in pieces) pieces[key] = "";
      show(this.#draft);
    } else if (type in pieces) {
      pieces[type] += delta;
      this.#drawing ||= requestAnimationFrame(() => {
        this.#drawing = 0;
        const text = pieces["assistant.delta"], thinking = pieces["thinking.delta"];
        show(this.#draft, text ? markdown(text) : thinking && quiet(`Thinking: ${thinking.slice(-300)}`));
      });
    }
  }
}
