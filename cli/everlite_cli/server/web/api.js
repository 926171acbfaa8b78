// Calls to the server. A failure is an Error whose message a user can act on.
"use strict";

// The server is down or wants another key. That is no fault of one message, and is over when any call succeeds.
class NoAccess extends Error {}
class NoKey extends NoAccess {}

async function call(path, options) {
  const key = String.fromCharCode(...new TextEncoder().encode($("key").value)); // a header holds bytes
  const headers = { "content-type": "application/json", authorization: `Bearer ${key}` };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new NoAccess("The server does not answer. Is “everlite serve” still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new NoKey(key ? "The API key is wrong." : "This server needs its API key.");
  const body = await response.json().catch(() => null); // a proxy's refusal is not JSON
  throw new Error(body?.error?.message ?? `the server answered with status ${response.status}`);
}

async function fetchTextModels(signal) {
  const response = await call("v1/models", { signal });
  const { data } = await response.json();
  return data.filter(({ kind }) => kind === "text").map(({ id }) => id);
}

// Yields an answer's chunks, up to the one with the finish_reason. A stream that ends sooner is an error.
async function* fetchAnswer(model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_cache: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let isFinished = false;
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      isFinished = Boolean(chunk.choices[0].finish_reason);
      yield chunk;
    }
  }
  if (!isFinished) throw new Error("the connection to the server was lost");
}
