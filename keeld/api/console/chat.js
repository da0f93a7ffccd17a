// One session: its transcript, and the means to steer it.

import { call, follow, newId } from "./api.js";
import { action, alertBox, h, quiet, show } from "./dom.js";
import { Transcript } from "./transcript.js";

async function upload(file) {
  const body = new FormData();
  body.append("file", file);
  return (await call("/v1/files", { body })).fileId;
}

// `deliver(body)` commits an input. What was typed stays in the box until it has.
function composer(alert, deliver, ...controls) {
  const text = h("textarea", { rows: 2, placeholder: "Message", "aria-label": "Message" });
  const chosen = h("span", { class: "quiet" });
  const name = () => show(chosen, [...files.files].map((file) => file.name).join(", "));
  const files = h("input", { type: "file", multiple: true, hidden: true, onchange: name });
  const send = h("button", { class: "primary" }, "Send");
  const submit = action(alert, async ({ submitter }) => {
    const typed = text.value;
    if (!typed.trim() && !files.files.length) return;
    const ids = await Promise.all([...files.files].map(upload));
    await deliver({ text: typed, files: ids, requestId: newId(), delivery: submitter.value || "queue" });
    if (text.value.startsWith(typed)) text.value = text.value.slice(typed.length);
    files.value = "";
    name();
    dispatchEvent(new Event("changed"));
  });
  text.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      send.click();
    }
  });
  if (matchMedia("(hover: hover)").matches) requestAnimationFrame(() => text.focus());
  return h("form", { class: "composer", onsubmit: submit }, alert, text,
    h("div", { class: "row" },
      h("button", { type: "button", onclick: () => files.click() }, "Attach"), files, chosen,
      h("span", { class: "gap" }), controls, send));
}

export async function newChat(main) {
  const { agents } = await call("/v1/agents");
  const choice = h("select", { "aria-label": "Agent" }, agents.map((agent) =>
    h("option", { value: agent.name, selected: agent.default }, `${agent.name} (${agent.modelId})`)));
  const sessionId = newId();
  const begin = async (body) => {
    await call("/v1/sessions", { body: { sessionId, agent: choice.value } });
    await call(`/v1/sessions/${sessionId}/input`, { body });
    location.hash = `#/sessions/${sessionId}`;
  };
  show(main,
    h("header", {}, h("h1", {}, "New session"), choice),
    h("div", { class: "page" }, quiet("Enter sends, and Shift+Enter begins a new line.")),
    composer(alertBox(), begin));
}

export async function chat(main, { id, signal, features }) {
  const path = `/v1/sessions/${encodeURIComponent(id)}`, alert = alertBox();
  const session = await call(path, { signal });
  const transcript = new Transcript((seq) =>
    action(alert, () => call(`${path}/retry`, { body: { seq, requestId: newId() } })));
  const stop = action(alert, () => call(`${path}/cancel`, { body: {} }));
  const steering = h("span", { class: "row", hidden: true },
    features["sessions.cancel"] && h("button", { type: "button", onclick: stop }, "Cancel"),
    h("button", { value: "guide", title: "Join the run that is under way" }, "Guide"));
  const page = h("div", { class: "page" }, transcript.element);
  show(main,
    h("header", {}, h("h1", {}, session.title || "Session"), h("span", { class: "quiet" }, session.agent)),
    page,
    !session.externalBackend && composer(alert, (body) => call(`${path}/input`, { body }), steering));

  let atEnd = true;
  page.addEventListener("scroll", () => (atEnd = page.scrollHeight - page.scrollTop - page.clientHeight < 80));
  new ResizeObserver(() => atEnd && page.scrollTo(0, page.scrollHeight)).observe(transcript.element);
  await follow(id, signal, (kind, payload, seq) => {
    transcript.add(kind, payload, seq);
    steering.hidden = !transcript.unfinished.size;
  });
}
