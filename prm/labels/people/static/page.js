// The server holds all state. The page shows only what has been saved, and builds it from text
// nodes, so that nothing in a solution is ever read as markup.

const MATHML = "http://www.w3.org/1998/Math/MathML";
const RETRY_MS = 1000;
const POLL_MS = 3000;
const BADGES = { 1: "+1", 0: "0", "-1": "−1" };
const NOTICES = {
  waiting: "The remaining tasks are with other people. This page will show one if it comes free.",
  done: "Everything is labelled. Thank you! Leave this page open, and any new work will appear.",
  failed: "Your screening answers differed too often from the reference labels to go on. Thank you for your time.",
  refused: "This link is no longer valid.",
};
const OUTCOMES = {
  solution: "The solution is complete.",
  found_error: "Stopped at the first wrong step.",
  give_up: "You gave up on this one.",
  bad_problem: "Marked as a bad problem.",
};

const $ = (id) => document.getElementById(id);
const pressed = (id) => $(id).ariaPressed === "true";
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
let view = { status: "loading" };
let queue = [];
let busy = false;
let offline = false;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function build(node) {
  if (typeof node === "string") return node;
  const made = document.createElementNS(MATHML, node.tag);
  for (const [name, value] of Object.entries(node.attributes)) made.setAttribute(name, value);
  made.append(...node.children.map(build));
  return made;
}

function content({ source, nodes }) {
  if (pressed("source")) return [element("code", "", source)];
  // Display maths brings its own line breaks.
  const isBlock = (node) => node?.attributes?.display === "block";
  return nodes.map((node, index) => {
    if (typeof node !== "string") return build(node);
    const text = isBlock(nodes[index - 1]) ? node.trimStart() : node;
    return isBlock(nodes[index + 1]) ? text.trimEnd() : text;
  });
}

function card(candidate) {
  const states = ["current", "upcoming", "flagged", "written"].filter((name) => candidate[name]);
  const badge = element("span", "badge", candidate.written ? "yours" : (BADGES[candidate.rating] ?? ""));
  const made = element("div", ["card", ...states].join(" "), element("div", "text", ...content(candidate)), badge);
  made.dataset.rating = candidate.rating ?? "";
  return made;
}

function render() {
  const working = view.status === "task";
  document.querySelector("main").hidden = document.querySelector("footer").hidden = !working;
  $("notice").hidden = working;
  $("notice").textContent = NOTICES[view.status] ?? "";
  $("labeller").textContent = view.labeller ?? "";
  $("progress").textContent = view.screening
    ? `Screening question ${view.done + 1} of ${view.screening}`
    : `${view.done ?? 0} submitted`;
  if (!working) return;

  for (const id of ["problem", "answer", "instructions"]) $(id).replaceChildren(...content(view[id]));
  $("guide").hidden = !pressed("help");
  $("heading").textContent = view.phase === 1 ? "Rate every candidate for the next step" : "Solution";
  $("steps").replaceChildren(...view.steps.map((candidates) => {
    const taken = candidates.filter((candidate) => candidate.taken);
    return element("li", "", ...(taken.length ? taken : candidates).map(card));
  }));
  for (const button of document.querySelectorAll("[data-do]")) {
    button.disabled = !view.moves.includes(button.dataset.do);
  }
  $("ratings").hidden = Boolean(view.finish_reason);
  $("ending").hidden = !view.finish_reason;
  $("outcome").textContent = OUTCOMES[view.finish_reason] ?? "";
  $("writer").hidden = !view.moves.includes("write");
  if (!$("writer").hidden) $("draft").focus({ preventScroll: true });
  const last = [...document.querySelectorAll(".card:not(.upcoming)")].at(-1);
  const focus = $("writer").hidden ? (document.querySelector(".current") ?? last) : $("writer");
  focus.scrollIntoView({ block: "nearest" });
}

function report(text, trouble = false) {
  $("saved").textContent = text;
  $("saved").className = trouble ? "trouble" : "";
}

// Resending is safe: a move names the state that it was made in, and is saved at most once.
async function post(body) {
  for (;;) {
    const options = { method: "POST", headers: { "Content-Type": "application/json" } };
    const response = await fetch(location.pathname, { ...options, body: JSON.stringify(body) }).catch(() => null);
    if (response?.status === 403) return { status: "refused" };
    if (response?.status === 413) return { ...view, error: "That step is too long." };
    const answer = await response?.json().catch(() => null);
    offline = !answer;
    if (answer) return answer;
    queue = [];
    report(body.do ? "Not saved yet: waiting for the server…" : "Waiting for the server…", Boolean(body.do));
    await sleep(RETRY_MS);
  }
}

async function send(move) {
  busy = true;
  if (move.do) report("Saving…");
  const before = view;
  view = await post(move.do ? { ...move, at: view.at } : {});
  busy = false;
  const newTask = view.at?.[0] !== before.at?.[0];
  // Keys typed ahead must not land on steps that were not yet on the screen.
  if (view.error || newTask || view.steps?.length !== before.steps?.length) queue = [];
  if (newTask || (move.do === "write" && !view.error)) $("draft").value = $("final").value = "";
  if (move.do === "undo" && !view.error) restoreDraft(before);
  report(view.error ?? (move.do ? "Saved" : ""), Boolean(view.error));
  if (newTask) for (const pane of document.querySelectorAll("article, aside")) pane.scrollTop = 0;
  render();
  if (view.status === "waiting" || view.status === "done") setTimeout(poll, POLL_MS);
  next();
}

// A tab that nobody is looking at must not claim new work.
function poll() {
  if (document.hidden) setTimeout(poll, POLL_MS);
  else send({});
}

function restoreDraft(before) {
  const undone = before.steps[view.steps?.length - 1]?.find((candidate) => candidate.written);
  if (undone && view.moves.includes("write")) $("draft").value = undone.source;
}

function next() {
  while (!busy && queue.length) {
    const move = queue.shift();
    if (view.moves?.includes(move.do)) send(move);
  }
}

function press(button) {
  if (!button.dataset.do) {
    button.ariaPressed = String(!pressed(button.id));
    return render();
  }
  if (offline) return;
  const move = { do: button.dataset.do };
  if (move.do === "rate") move.rating = Number(button.dataset.rating);
  if (move.do === "write") {
    const answer = $("final").value.trim();
    move.text = $("draft").value.trim() + (answer && `\n\n# Answer\n\n${answer}`);
  }
  queue.push(move);
  next();
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  if (event.detail) button.blur(); // Otherwise Enter would press it again.
  press(button);
});

document.addEventListener("keydown", (event) => {
  const modified = event.ctrlKey || event.metaKey || event.altKey;
  if (event.target.matches("textarea, input")) {
    if (event.key === "Escape") event.target.blur();
    if (event.key === "Enter" && modified) press(document.querySelector("[data-do=write]"));
    return;
  }
  if (modified || event.repeat || (event.key === "Enter" && event.target.matches("button"))) return;
  const key = CSS.escape(event.key.toLowerCase());
  const button = document.querySelector(`[data-keys~="${key}"]`);
  if (!button) return;
  event.preventDefault();
  press(button);
});

send({});
