"use strict";
// Whatever comes from the cluster enters the page as a text node, and never as markup.

const PAUSE_MS = 1000;
// This outlasts the server's own wait for Redis, whose error says more.
const TIMEOUT_MS = 15000;
// Most are Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS = ["#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#d9c81e", "#7b61c9", "#0072b2"];
const LINKS = { local: "on the center", direct: "direct", tunnel: "SSH tunnel" };
// What the kinds of job are, where their names do not say it.
const KINDS = {
  probe: "A probe measures a worker and its link.",
  preload: "A preload sends weights ahead of the tiles.",
  collect: "A collect fetches the weight gradients that a worker has added up.",
  round: "A round is a worker's batches of training, between two averagings.",
  prediction: "A prediction is some batches of predict.",
};

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function coloured(made, worker) {
  const number = worker ? worker.colour : 0;
  made.style.setProperty("--colour", COLOURS[number] ?? `hsl(${number * 137.5} 55% 55%)`);
  return made;
}

const named = (worker, name) => element("span", "", coloured(element("i", ""), worker), name);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const quiet = (text) => element("span", "quiet", text);
const ago = (minutes) => (minutes ? `${counted(minutes, "minute")} ago` : "just now");

function rate(bytes) {
  return bytes >= 1e5 ? `${(bytes / 1e6).toFixed(1)} MB/s` : `${(bytes / 1e3).toFixed(0)} kB/s`;
}

// Changes only the nodes that differ. That is cheaper to paint, and keeps what the user selected.
function patch(parent, children) {
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (fresh.hasChildNodes() && old.cloneNode().isEqualNode(fresh.cloneNode())) {
      patch(old, [...fresh.childNodes]);
    } else old.replaceWith(fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function meter(label, percent) {
  if (percent === undefined) return [];
  const bar = element("div", "");
  bar.style.width = `${Math.round(percent)}%`;
  const number = element("span", "number", `${Math.round(percent)}%`);
  return [quiet(label), element("div", "meter", bar), number];
}

function workerRow(worker) {
  const isReady = worker.state === "ready";
  const losses = worker.restarts && `lost ${counted(worker.restarts, "time")}`;
  const facts = [worker.device, losses].filter(Boolean).join(", ");
  return element(
    "li", "heading",
    element("span", "", named(worker, worker.name), quiet(` ${facts}`)),
    isReady ? quiet(counted(worker.jobs_done, "job"))
      : element("span", `state ${worker.state}`, worker.state),
  );
}

function hostCard(host, workers) {
  const link = [LINKS[host.link], host.state !== "lost" && rate(host.bytes_per_second)];
  const state = element("span", `state ${host.state}`, host.state);
  return element(
    "article", `host ${host.state}`,
    element("div", "heading", element("h3", "", host.name), state),
    host.software && quiet(host.software),
    element(
      "div", "facts", ...meter("CPU", host.cpu_percent), ...meter("Memory", host.memory_percent),
      quiet("Link"), element("span", "link", link.filter(Boolean).join(", ") || "unknown"),
    ),
    element("ul", "workers", ...workers.filter((w) => w.host === host.name).map(workerRow)),
    ...host.errors.map((text) => element("p", "error", text)),
    ...host.logged.map(({ text, minutes_ago }) => element(
      "p", minutes_ago && host.state === "ready" ? "error past" : "error",
      quiet(`${ago(minutes_ago)}\n`), text,
    )),
  );
}

// Draws a step chart, with a height from 0 to 100 for each tick.
function stepChart(name, heights) {
  const steps = heights.map((height, tick) =>
    height === heights[tick - 1] ? "" : `H${tick}V${100 - height}`);
  return svgElement("path", { class: name, d: `M0 100${steps.join("")}H${heights.length}V100Z` });
}

// Draws one worker's timeline. `timeline.py` defines the marks.
function workerTimeline({ marks, computing, transferring }) {
  const where = (wanted) => [...marks].map((mark) => (wanted.includes(mark) ? 100 : 0));
  return svgElement(
    "svg", { viewBox: `0 0 ${marks.length} 100`, preserveAspectRatio: "none" },
    stepChart("waiting", where(".")),
    stepChart("holding", where("h")),
    stepChart("absent", where("x")),
    stepChart("transferring", computing.map((share, tick) => share + transferring[tick])),
    stepChart("computing", computing),
  );
}

function timeline({ workers, tick_seconds }) {
  if (!workers.length) return [quiet("No workers.")];
  const seconds = workers[0].marks.length * tick_seconds;
  const labels = [4, 3, 2, 1].map((quarters) => `${(seconds * quarters) / 4} s ago`);
  return [
    ...workers.flatMap((worker) => [named(worker, worker.name), workerTimeline(worker)]),
    element("div", "axis", ...[...labels, "now"].map(quiet)),
  ];
}

function tileMap({ board, workers }) {
  if (!board) return [quiet("The tiles of the next distributed call will appear here.")];
  const { cells, columns } = board;
  const outlines = new Map();
  cells.forEach((name, index) => {
    const corner = `M${index % columns}.05 ${Math.floor(index / columns)}.05`;
    outlines.set(name, `${outlines.get(name) ?? ""}${corner}h.9v.9h-.9z`);
  });
  const worker = (name) => workers.find((other) => other.name === name);
  const paths = [...outlines].map(([name, d]) => name === null
    ? svgElement("path", { d, class: "waiting" })
    : coloured(svgElement("path", { d }, svgElement("title", {}, name)), worker(name)));
  const names = [...outlines.keys()].filter((name) => name !== null).sort();
  const progress = `${board.done.toLocaleString("en")} of ${counted(board.tiles, "tile")}`;
  return [
    element("div", "heading", element("span", "", board.title), element("span", "", progress)),
    quiet(`${board.program}, ${ago(board.minutes_ago)}${board.has_left ? ". It has left." : ""}`),
    svgElement("svg", { viewBox: `0 0 ${columns} ${Math.ceil(cells.length / columns)}` }, ...paths),
    element("ul", "legend", ...names.map((name) => element("li", "", named(worker(name), name)))),
  ];
}

function queueTable({ queue }) {
  if (!queue.length) return [quiet("No program is connected.")];
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const rows = queue.map((program) => row("td", [
    program.program,
    program.waiting.toLocaleString("en"),
    program.ahead.toLocaleString("en"),
    program.running,
    Object.entries(program.done).map(([kind, count]) => counted(count, kind)).join(", ") || 0,
    program.per_second.toFixed(1),
  ]));
  const head = row("th", ["Program", "Waiting", "Fetched ahead", "Running", "Done", "Per second"]);
  const kinds = Object.keys(KINDS).filter((kind) => queue.some(({ done }) => kind in done));
  const notes = kinds.map((kind) => element("p", "quiet", KINDS[kind]));
  return [element("table", "", head, ...rows), ...notes];
}

function errorNote({ text, program, minutes_ago }) {
  return element("p", "error", quiet(`${program}, ${ago(minutes_ago)}\n`), text);
}

function summary({ hosts, workers, redis }) {
  const live = (things) => things.filter((thing) => thing.state !== "lost").length;
  const lost = workers.length - live(workers);
  const counts = `${counted(live(hosts), "host")}, ${counted(live(workers), "worker")}`;
  return `${counts}${lost ? ` (${lost} lost)` : ""}, Redis at ${redis}`;
}

function show(state) {
  const fill = (id, children) => patch(document.getElementById(id), children);
  const text = (words) => [document.createTextNode(words)];
  document.querySelector("main").hidden = Boolean(state.error);
  document.getElementById("verdict").classList.toggle("trouble", Boolean(state.error));
  fill("verdict", text(state.error ?? state.verdict));
  fill("summary", text(state.error ? "Trying again every second" : summary(state)));
  if (state.error) return;
  fill("hosts", state.hosts.map((host) => hostCard(host, state.workers)));
  fill("timeline", timeline(state));
  fill("board", tileMap(state));
  fill("queue", queueTable(state));
  fill("errors", state.errors.map(errorNote));
}

async function fetchState() {
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const answer = await fetch(`state${location.search}`, { signal });
    return answer.ok ? await answer.json() : { error: await answer.text() };
  } catch {
    return { error: "The dashboard does not answer. Run add-package dashboard again." };
  }
}

// A hidden page asks for nothing, and the masters then stop reporting.
async function refresh() {
  try {
    if (!document.hidden) show(await fetchState());
  } finally {
    setTimeout(refresh, PAUSE_MS);
  }
}

refresh();
