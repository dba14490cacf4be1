// Pages arrive already escaped from the server. What a model says is only ever set as text.
"use strict";

const KEY = "privray-token";
const LOST = "The connection to the server was lost. Check that it is running, and try again.";

function ask(url, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(KEY)}`, "Content-Type": "application/json" };
  return fetch(url, { ...options, headers: { ...headers, ...options.headers } });
}

// What the server said is wrong. A proxy in front of it may answer in its own way.
async function refusal(answer) {
  const body = await answer.json().catch(() => null);
  return body?.error?.message ?? `The server is not ready (HTTP ${answer.status}). Try again in a moment.`;
}

async function openPage() {
  const form = document.querySelector("#sign-in");
  let problem = "";
  if (sessionStorage.getItem(KEY)) {
    try {
      const answer = await ask(location.href, { headers: { Accept: "text/html" } });
      if (answer.status === 401 || answer.status === 403) {
        sessionStorage.removeItem(KEY);
        problem = answer.status === 401 ? "That token is wrong or revoked." : "That token may spend, but not read.";
      } else if (answer.headers.get("Content-Type")?.startsWith("text/html")) {
        const page = new DOMParser().parseFromString(await answer.text(), "text/html");
        document.title = page.title;
        document.body.replaceWith(page.body);
        return;
      } else {
        problem = await refusal(answer);
      }
    } catch {
      problem = /^[ -~]+$/.test(sessionStorage.getItem(KEY)) ? LOST : "That token is wrong or revoked.";
    }
  }
  form.querySelector(".error").textContent = problem;
  form.hidden = false;
  form.elements.token.focus();
}

async function exportHistory(button) {
  const trouble = document.querySelector("#trouble");
  trouble.textContent = "";
  try {
    const answer = await ask(`/budget/history?format=csv${button.dataset.query}`);
    if (answer.status === 401) return location.reload();
    if (answer.ok) {
      const link = Object.assign(document.createElement("a"), { download: "privray-history.csv" });
      link.href = URL.createObjectURL(await answer.blob());
      link.click();
    } else {
      trouble.textContent = await refusal(answer);
    }
  } catch {
    trouble.textContent = LOST;
  }
  trouble.hidden = !trouble.textContent;
}

async function* events(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    yield* blocks.filter((block) => block !== "data: [DONE]").map((block) => JSON.parse(block.slice("data: ".length)));
  }
}

const requests = new WeakMap();

// An answer must never stand under the name of another model than the one that wrote it.
function clear(side) {
  requests.get(side)?.abort();
  for (const part of side.querySelectorAll("output, [role=status]")) part.textContent = "";
}

async function answerIn(side, request) {
  clear(side);
  const { signal } = requests.set(side, new AbortController()).get(side);
  const [output, status] = ["output", "[role=status]"].map((part) => side.querySelector(part));
  const began = performance.now();
  let ending = "";
  let outcome = LOST;
  status.textContent = "Writing…";
  try {
    const body = JSON.stringify({ ...request, model: side.querySelector("select").value });
    const answer = await ask("/v1/chat/completions", { method: "POST", body, signal });
    for await (const event of answer.ok ? events(answer) : [{ error: { message: await refusal(answer) } }]) {
      if (signal.aborted) return;
      if (event.error) outcome = `Failed: ${event.error.message}`;
      for (const choice of event.choices ?? []) {
        output.append(choice.delta.content ?? "");
        if (choice.finish_reason === "length") ending = ", cut off at the limit";
      }
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      if (event.usage) outcome = `${event.usage.completion_tokens} tokens in ${seconds} s${ending}`;
    }
  } catch {
    // A stream that breaks, like one that just stops, ends before its count of tokens.
  }
  if (!signal.aborted) status.textContent = outcome;
}

function compare(form) {
  const request = {
    messages: [{ role: "user", content: form.elements.prompt.value }],
    temperature: form.elements.temperature.valueAsNumber,
    max_tokens: form.elements.max_tokens.valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31),
    stream: true,
    stream_options: { include_usage: true },
  };
  for (const side of form.querySelectorAll(".side")) answerIn(side, request);
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.id === "compare") return compare(event.target);
  sessionStorage.setItem(KEY, event.target.elements.token.value.trim());
  openPage();
});

document.addEventListener("change", ({ target }) => {
  if (target.matches(".side select")) clear(target.closest(".side"));
});

document.addEventListener("click", ({ target }) => {
  if (target.dataset.action === "print") print();
  if (target.dataset.action === "export") exportHistory(target);
  if (target.dataset.action === "sign-out") {
    sessionStorage.removeItem(KEY);
    location.reload();
  }
});

if (document.querySelector("#sign-in")) openPage();
