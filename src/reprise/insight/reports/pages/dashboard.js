"use strict";

const PERIOD_MS = 2000;
const ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };
const byId = (id) => document.getElementById(id);
const number = (count) => count.toLocaleString("en");
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);
const words = (reason) => reason.replace("_", " ");

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function visible(text) {
  const escaped = (found) => ESCAPES[found] ?? `\\u{${found.codePointAt(0).toString(16)}}`;
  return text.replace(/(?! )[\p{C}\p{Z}]/gu, escaped);
}

// Strings become text nodes, so nothing in a prompt is ever markup.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function fill(id, headings, rows) {
  const cell = (content, column) => element("td", column < headings.length - 1 ? "short" : "", content);
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  head.lastChild.style.width = "auto";
  const body = rows.map((row) => element("tr", "", ...row.map(cell)));
  byId(id).replaceChildren(...(rows.length ? [head, ...body] : [element("caption", "faint", "None")]));
}

function sides(text) {
  if (!text) return "";
  const side = (rest, tone) => [visible(text.before), element("mark", tone, visible(rest))];
  const earlier = text.earlier === null ? [] : [...side(text.earlier, "reused"), "\n"];
  return element("code", "", ...earlier, ...side(text.request, "lost"));
}

function bar(rate) {
  const made = element("div", rate === null ? "cold" : "");
  made.style.height = percent(rate ?? 0);
  made.title = percent(rate);
  return made;
}

function show(data) {
  const texts = {
    model: data.model,
    rate: percent(data.hit_rate),
    counts: `of ${number(data.prompt_tokens)} tokens in ${number(data.requests)} requests`,
    saved: duration(data.prefill_seconds_saved),
    "wait-hits": duration(data.first_token_seconds.hits),
    "wait-misses": duration(data.first_token_seconds.misses),
    since: new Date(Date.now() - 1000 * byId("window").value).toLocaleTimeString(),
  };
  for (const [id, text] of Object.entries(texts)) byId(id).textContent = text;
  byId("rates").replaceChildren(...data.hit_rates.map(bar));

  fill("reasons", ["Reason", "Tokens"], Object.entries(data.missed_tokens).map(
    ([reason, tokens]) => [words(reason), number(tokens)]));
  fill("stores", ["Tier", "Reused", "Holds"], Object.entries(data.stores).map(([name, store]) => {
    const share = store.capacity ? ` (${percent(store.filled / store.capacity)} full)` : "";
    return [name, number(data.tiers[name] ?? 0), "tokens" in store ? number(store.tokens) + share : "–"];
  }));
  fill("misses", ["Time", "Reused", "Reason", "Where", "Earlier text, then the request's"], data.misses.map((miss) => [
    new Date(1000 * miss.time).toLocaleTimeString(),
    `${number(miss.cached_tokens)} of ${number(miss.prompt_tokens)}`,
    words(miss.reason),
    element("code", "short", miss.where ? `${miss.where}:${miss.offset}` : ""),
    sides(miss.text),
  ]));
  fill("prefixes", ["Tokens", "Hits so far", "Saved so far", "Text"], data.prefixes.map((prefix) => [
    number(prefix.tokens), number(prefix.hits), number(prefix.saved), element("code", "", visible(prefix.text ?? "")),
  ]));
}

let key = null;
let latest = 0;

async function refresh() {
  const own = ++latest;
  let trouble = "";
  try {
    // A header holds bytes, and the server reads a key as UTF-8.
    const bearer = key && String.fromCharCode(...new TextEncoder().encode(key));
    const response = await fetch("dashboard/data", {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bearer}` }) },
      body: JSON.stringify({ seconds: Number(byId("window").value), cache_salt: byId("salt").value || null }),
    });
    const data = await response.json();
    if (own !== latest) return;
    const locked = response.status === 401;
    byId("login").hidden = !locked;
    byId("figures").hidden = locked;
    if (response.ok) show(data);
    else if (locked) trouble = key ? "That key is wrong." : "";
    else trouble = data.error.message;
  } catch {
    trouble = "The server does not answer. These figures may be old.";
  }
  Object.assign(byId("trouble"), { textContent: trouble, hidden: !trouble });
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  refresh();
});
for (const id of ["window", "salt"]) byId(id).addEventListener("input", refresh);
(async function poll() {
  if (!document.hidden && byId("login").hidden) await refresh();
  setTimeout(poll, PERIOD_MS);
})();
