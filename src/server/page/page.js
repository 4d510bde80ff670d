// The chat page. What the model, the server or the user wrote only ever becomes a text node.

const UNAUTHORIZED = 401;
const ALTERNATIVES = 5;
const DOUBT_THRESHOLDS = [0.75, 0.4, 0.15, 0.05]; // as in the legend
const NUMBER_SETTINGS = ["temperature", "max_tokens", "top_p", "top_k", "min_p", "repetition_penalty"];

// A browser opens six connections to a server at most, and the replay needs one of them.
const OTHER_PROMPTS = [
  "Count upwards from one.",
  "Explain how a sailing boat can travel against the wind.",
  "Write a Python function that merges two sorted lists, and then describe how you would test it.",
  "Tell a long story about a lighthouse keeper who finds a letter in a bottle, in which a stranger " +
    "asks for help with a chart of an island that nobody else has seen.",
];
const OTHERS_EXTRA_TOKENS = 256; // so that the others outlast the replay

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// ---- The server ----

let apiKey = "";

class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, body, signal) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  const options = { headers, signal };
  if (body) {
    headers["Content-Type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  }
  const response = await fetch(path, options).catch(() => {
    throw new ServerError("The server cannot be reached.");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null); // a proxy may answer in HTML
  const reason = answer?.error?.message ?? response.statusText;
  throw new ServerError(`The server answered ${response.status}: ${reason}`, response.status);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(`The server failed: ${chunk.error.message}`);
      yield chunk;
    }
  }
}

// One streamed request and all that has come back for it.
class Generation {
  text = "";
  ids = [];
  scores = [];

  constructor(body) {
    this.body = body;
  }

  // Never rejects: afterwards there is a `finishReason`, an `error`, or neither if it was stopped.
  async run(signal, onChoice) {
    try {
      const body = { ...this.body, stream: true, separate_reasoning: false }; // every token is shown
      const response = await request("v1/chat/completions", body, signal);
      for await (const chunk of chunksOf(response)) {
        this.#take(chunk);
        onChoice?.(chunk.choices[0]);
      }
    } catch (error) {
      if (!signal.aborted) this.error = error;
    }
  }

  #take(chunk) {
    const [choice] = chunk.choices;
    this.seed ??= this.body.seed ?? String(chunk.seed); // a typed seed may not fit a Number
    this.promptIds ??= chunk.prompt_token_ids;
    this.profile = chunk.system_fingerprint;
    this.text += choice.delta.content ?? "";
    this.ids.push(...(choice.token_ids ?? []));
    this.scores.push(...(choice.logprobs?.content ?? []));
    this.finishReason = choice.finish_reason;
    this.hash = choice.logits_hash;
    this.latest = { time: performance.now(), count: this.ids.length };
    if (this.ids.length) this.first ??= this.latest;
  }

  // Counted from the first token, so that it leaves out the prompt. NaN until there are two.
  get tokensPerSecond() {
    if (!this.first) return NaN;
    return (1000 * (this.latest.count - this.first.count)) / (this.latest.time - this.first.time);
  }
}

// ---- Replays ----

// Resolves once the request is generating or has ended.
function startOther(content, maxTokens, signal) {
  const other = new Generation({
    messages: [{ role: "user", content }],
    max_tokens: maxTokens,
    ignore_eos: true,
    return_token_ids: true,
  });
  return new Promise((resolve) => other.run(signal, () => resolve(other)).then(() => resolve(other)));
}

// Runs `original` again while other requests generate. `company` counts those that really did.
async function replayAmongOthers(original, signal, onProgress) {
  const dismissal = new AbortController();
  const othersSignal = AbortSignal.any([signal, dismissal.signal]);
  const length = original.ids.length;
  const others = await Promise.all(
    OTHER_PROMPTS.map((prompt) => startOther(prompt, length + OTHERS_EXTRA_TOKENS, othersSignal)),
  );
  // A new salt keeps the prefix cache out of it, so the prompt is computed again too.
  const salt = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const body = { ...original.body, seed: original.seed, cache_salt: salt };
  if (!original.finishReason) body.max_tokens = length;

  const replay = new Generation(body);
  let running;
  await replay.run(signal, () => {
    running ??= others.filter((other) => !other.finishReason && !other.error);
    onProgress(replay.ids.length);
  });
  dismissal.abort();
  return { replay, company: running?.length ?? 0 };
}

// The first position at which two lists differ, or -1. Floats are sent with enough digits to tell
// any two apart, so equal JSON means equal bits.
function firstDifference(ours, theirs) {
  for (let i = 0; i < Math.max(ours.length, theirs.length); i++) {
    if (JSON.stringify(ours[i]) !== JSON.stringify(theirs[i])) return i;
  }
  return -1;
}

function compareLists(name, ours, theirs) {
  const at = firstDifference(ours, theirs);
  const same = at < 0;
  return { name, same, detail: same ? `all ${ours.length} equal` : `differ from token ${at + 1}` };
}

function compareValues(name, ours, theirs) {
  const same = ours === theirs;
  return { name, same, detail: same ? ours : `${ours}, then ${theirs}` };
}

function judge(original, replay, company) {
  if (replay.error) return { tone: "bad", title: "The replay failed", note: replay.error.message };
  if (!replay.finishReason) return { tone: "unsure", title: "Replay stopped", note: "Nothing was compared." };

  const checks = [
    compareValues("Profile", original.profile, replay.profile),
    compareLists("Prompt tokens", original.promptIds, replay.promptIds),
    compareLists("Reply tokens", original.ids, replay.ids),
    compareLists("Logprobs", original.scores, replay.scores),
  ];
  if (original.hash) checks.push(compareValues("Logits hash", original.hash, replay.hash));
  const note = company
    ? `Computed again from the prompt, alongside ${counted(company, "other request")}.`
    : "Computed again from the prompt, but the server ran none of the other requests alongside it.";

  if (!checks.every((check) => check.same)) return { tone: "bad", title: "The bits differ", note, checks };
  if (original.hash) return { tone: company ? "good" : "unsure", title: "The bits match", note, checks };
  const caveat = "The reply was cut short, so it has no hash of its logits to compare.";
  return { tone: "unsure", title: "Tokens and logprobs match so far", note: `${note} ${caveat}`, checks };
}

function showVerdict(box, { tone = "", title, note, checks = [] }) {
  const rows = checks.flatMap(({ name, same, detail }) => [
    element("dt", "", name),
    element("dd", same ? "" : "differs", `${same ? "✓" : "✗"} ${detail}`),
  ]);
  box.className = `verdict ${tone}`;
  box.replaceChildren(element("strong", "", title), element("p", "", note));
  if (rows.length) box.append(element("dl", "", ...rows));
}

// ---- Tokens and their alternatives ----

const scoresOfSpan = new WeakMap();
let explainedSpan = null;

function alternativeRow({ token, logprob }, chosen) {
  const percent = 100 * Math.exp(logprob);
  const name = token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
  const share = percent < 0.01 ? "<0.01%" : `${percent.toFixed(2)}%`;
  const row = element("p", chosen ? "chosen" : "", element("span", "", name), element("span", "", share));
  row.style.setProperty("--share", `${percent}%`);
  return row;
}

function alternativesTable(score) {
  const listed = score.top_logprobs.some(({ token }) => token === score.token);
  const entries = listed ? score.top_logprobs : [...score.top_logprobs, score];
  return element("div", "", ...entries.map((entry) => alternativeRow(entry, entry.token === score.token)));
}

// Shows the alternatives beside `span`, or hides them if it is not a token.
function explain(span) {
  const box = byId("alternatives");
  const scores = scoresOfSpan.get(span);
  explainedSpan?.removeAttribute("aria-describedby");
  explainedSpan = scores ? span : null;
  box.hidden = !scores;
  if (!scores) return;
  span.setAttribute("aria-describedby", box.id);
  box.replaceChildren(...scores.map(alternativesTable));

  const gap = 8;
  const { left, top, bottom } = span.getBoundingClientRect();
  const fitsBelow = bottom + gap + box.offsetHeight <= innerHeight;
  box.style.left = `${Math.max(gap, Math.min(left, innerWidth - box.offsetWidth - gap))}px`;
  box.style.top = `${fitsBelow ? bottom + gap : Math.max(gap, top - gap - box.offsetHeight)}px`;
}

// A reply is one stop for the Tab key, and the arrow keys move within it.
function moveAmongTokens(event) {
  const span = event.target;
  if (!scoresOfSpan.has(span)) return;
  const next = {
    ArrowLeft: span.previousElementSibling,
    ArrowRight: span.nextElementSibling,
    Home: span.parentElement.firstElementChild,
    End: span.parentElement.lastElementChild,
  }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
}

function focusToken({ target }) {
  if (!scoresOfSpan.has(target)) return;
  target.parentElement.querySelector('[tabindex="0"]').tabIndex = -1;
  target.tabIndex = 0;
  explain(target);
}

// ---- Replies ----

class ReplyView {
  root = byId("reply-template").content.firstElementChild.cloneNode(true);
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #held = []; // tokens that end inside a character share a span with the one that completes it

  constructor(generation) {
    this.generation = generation;
    this.root.ariaBusy = "true";
  }

  part(name) {
    return this.root.querySelector(`.${name}`);
  }

  add(choice) {
    for (const score of choice.logprobs?.content ?? []) {
      this.#held.push(score);
      this.#addSpan(this.#decoder.decode(Uint8Array.from(score.bytes ?? []), { stream: true }));
    }
    if (choice.finish_reason === "stop") this.#markEndToken();
    const { ids, seed, tokensPerSecond } = this.generation;
    this.part("text").append(choice.delta.content ?? "");
    this.part("count").textContent = counted(ids.length, "token");
    this.part("seed").textContent = `seed ${seed}`;
    if (Number.isFinite(tokensPerSecond)) {
      this.part("speed").textContent = `${tokensPerSecond.toFixed(1)} tokens/s`;
    }
  }

  finish() {
    const { error, finishReason } = this.generation;
    this.#addSpan(this.#decoder.decode());
    this.root.ariaBusy = "false";
    this.part("replay").hidden = false;
    if (finishReason === "length") this.part("ending").textContent = "Reached the token limit";
    if (!finishReason) this.part("ending").textContent = error ? "Cut short by an error" : "Stopped";
  }

  // The token that ends a reply has a probability, but is no part of its text.
  #markEndToken() {
    const span = this.part("tokens").lastElementChild;
    span?.replaceChildren("end");
    span?.classList.add("end");
  }

  #addSpan(text) {
    if (!text) return;
    const probability = Math.exp(this.#held.reduce((sum, score) => sum + score.logprob, 0));
    const doubt = DOUBT_THRESHOLDS.filter((threshold) => probability < threshold).length;
    const span = element("span", `doubt-${doubt}`, text);
    span.tabIndex = this.part("tokens").firstChild ? -1 : 0;
    scoresOfSpan.set(span, this.#held.splice(0));
    this.part("tokens").append(span);
  }
}

// ---- The conversation ----

let conversation = [];
let activity = null; // the AbortController of the reply or replay in progress

function showError(error) {
  const wantsKey = error?.status === UNAUTHORIZED;
  byId("error").textContent = error && !wantsKey ? error.message : "";
  if (wantsKey) askForKey();
}

// Makes a change, and keeps the end of the conversation in view unless the reader has left it.
function following(change) {
  const scroller = byId("scroller");
  const slack = 40;
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < slack;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setActivity(controller) {
  const buttonHadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  activity = controller;
  byId("send").hidden = Boolean(activity);
  byId("stop").hidden = !activity;
  for (const button of document.querySelectorAll(".replay")) button.ariaDisabled = String(Boolean(activity));
  if (buttonHadFocus) byId("message").focus();
}

// Runs `work` unless something else is running. The Stop button aborts the signal that it gets.
async function exclusively(work) {
  if (activity) return;
  setActivity(new AbortController());
  showError(null);
  try {
    await work(activity.signal);
  } finally {
    setActivity(null);
  }
}

function chatBody(question) {
  const fields = byId("settings").elements;
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const body = {
    messages: [...system, ...conversation, question],
    logprobs: true,
    top_logprobs: ALTERNATIVES,
    return_token_ids: true,
    return_logits_hash: true,
  };
  for (const name of NUMBER_SETTINGS) {
    if (fields[name].value) body[name] = fields[name].valueAsNumber;
  }
  const seed = fields.seed.value.trim();
  if (seed && Number(seed) !== -1) body.seed = seed; // -1 means no seed, so it could not replay
  return body;
}

function setMessage(text) {
  byId("message").value = text;
  fitMessage();
}

function fitMessage() {
  const message = byId("message");
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function showTurns(change) {
  change(byId("turns"));
  byId("welcome").hidden = byId("turns").hasChildNodes();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

async function ask(content, signal) {
  const question = { role: "user", content };
  const generation = new Generation(chatBody(question));
  const view = new ReplyView(generation);
  const bubble = element("div", "question", content);
  bubble.dir = "auto";
  setMessage("");
  showTurns((turns) => turns.append(bubble, view.root));

  await generation.run(signal, (choice) => following(() => view.add(choice)));
  if (!view.root.isConnected) return; // a new chat has begun
  if (generation.ids.length) {
    conversation.push(question, { role: "assistant", content: generation.text });
    view.part("replay").addEventListener("click", () => exclusively((stop) => checkReply(view, stop)));
    following(() => view.finish());
    byId("profile").textContent = generation.profile;
    byId("announcer").textContent = generation.text;
  } else {
    // Nothing came of it, so the question goes back to where it can be sent again.
    showTurns(() => [bubble, view.root].forEach((node) => node.remove()));
    setMessage([content, byId("message").value].filter(Boolean).join("\n"));
  }
  showError(generation.error);
}

async function checkReply(view, signal) {
  const original = view.generation;
  const box = view.part("verdict");
  const show = (verdict) => following(() => showVerdict(box, verdict));
  box.ariaBusy = "true";
  show({ title: "Replaying", note: `Starting ${OTHER_PROMPTS.length} other requests` });
  const { replay, company } = await replayAmongOthers(original, signal, (count) =>
    show({ title: "Replaying", note: `${count} of ${counted(original.ids.length, "token")}` }),
  );
  box.ariaBusy = "false";
  show(judge(original, replay, company));
  if (replay.error?.status === UNAUTHORIZED) askForKey();
}

function send(event) {
  event.preventDefault();
  const content = byId("message").value;
  if (!content.trim()) return;
  if (byId("settings").checkValidity()) {
    exclusively((signal) => ask(content, signal));
  } else {
    showSettings(true);
    byId("settings").reportValidity();
  }
}

function newChat() {
  activity?.abort();
  conversation = [];
  showTurns((turns) => turns.replaceChildren());
  showError(null);
  byId("message").focus();
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("toggle-settings").ariaExpanded = String(shown);
}

// ---- The model and the key ----

function askForKey() {
  byId("key-error").textContent = apiKey ? "The server did not accept that key." : "";
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
  byId("key").select();
}

async function connect() {
  try {
    const [model] = (await (await request("v1/models")).json()).data;
    byId("model").textContent = model.id;
    byId("profile").textContent = model.system_fingerprint;
    document.title = `${model.id} · Keel`;
    showError(null);
  } catch (error) {
    showError(error);
    if (error.status === UNAUTHORIZED) return;
  }
  byId("key-dialog").close();
}

// ---- Events ----

const on = (id, type, listener) => byId(id).addEventListener(type, listener);

on("composer", "submit", send);
on("message", "input", fitMessage);
on("message", "keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
on("stop", "click", () => activity?.abort());
on("new-chat", "click", newChat);
on("toggle-settings", "click", () => showSettings(byId("settings").hidden));
on("colour", "change", ({ target }) => {
  byId("turns").classList.toggle("coloured", target.checked);
  byId("legend").hidden = !target.checked;
});
on("turns", "mouseover", ({ target }) => explain(target));
on("turns", "mouseleave", () => explain(document.activeElement));
on("turns", "focusin", focusToken);
on("turns", "focusout", () => explain(null));
on("turns", "keydown", moveAmongTokens);
on("scroller", "scroll", () => explain(explainedSpan));
on("key-form", "submit", (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim();
  connect();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  explain(null);
  activity?.abort();
});

connect();
