// Draws the hosts, the workers' timelines, the tile map and the queue.

const LINKS = { local: "on the center", direct: "direct", tunnel: "SSH tunnel" };
// What the kinds of job are, where their names do not say it.
const KINDS = {
  probe: "A probe measures a worker and its link.",
  preload: "A preload sends weights ahead of the tiles.",
  collect: "A collect fetches the weight gradients that a worker has added up.",
  round: "A round is a worker's batches of training, between two averagings.",
  prediction: "A prediction is some batches of predict.",
};

function meter(label, percent, text = `${Math.round(percent)}%`) {
  if (!Number.isFinite(percent)) return [];
  const bar = element("div", "");
  bar.style.width = `${Math.round(percent)}%`;
  return [quiet(label), element("div", "meter", bar), element("span", "number", text)];
}

function gpuFacts({ name, percent, used_bytes, total_bytes }, index) {
  const gigabytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
  const memory = `${gigabytes(used_bytes)} of ${gigabytes(total_bytes)} GB`;
  return [
    quiet(`GPU ${index}`), element("span", "text gpu", name),
    ...meter("Load", percent),
    ...meter("Memory", used_bytes === null ? null : (100 * used_bytes) / total_bytes, memory),
  ];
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
  const link = [LINKS[host.link], host.state !== "lost" && `${size(host.bytes_per_second)}/s`];
  const state = element("span", `state ${host.state}`, host.state);
  return element(
    "article", `host ${host.state}`,
    element("div", "heading", element("h3", "", host.name), state),
    host.software && quiet(host.software),
    element(
      "div", "facts", ...meter("CPU", host.cpu_percent), ...meter("Memory", host.memory_percent),
      quiet("Link"), element("span", "text", link.filter(Boolean).join(", ") || "unknown"),
      ...(host.gpus ?? []).flatMap(gpuFacts),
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
  const progress = `${number(board.done)} of ${counted(board.tiles, "tile")}`;
  return [
    element("div", "heading", element("span", "", board.title), element("span", "", progress)),
    quiet(`${board.program}, ${ago(board.minutes_ago)}${board.has_left ? ". It has left." : ""}`),
    svgElement("svg", { viewBox: `0 0 ${columns} ${Math.ceil(cells.length / columns)}` }, ...paths),
    element("ul", "legend", ...names.map((name) => element("li", "", named(worker(name), name)))),
  ];
}

function queueEntry(program) {
  const byKind = (counts) => Object.entries(counts).map(([kind, n]) => counted(n, kind)).join(", ");
  const facts = {
    Waiting: number(program.waiting),
    "Fetched ahead": number(program.ahead),
    Running: number(program.running),
    Done: byKind(program.done) || "0",
    Failed: byKind(program.failed) || "0",
    "Per second": program.per_second ? rounded(program.per_second) : "\u2013",
  };
  const cells = Object.entries(facts).map(([label, value]) =>
    element("div", "", element("dt", "quiet", label), element("dd", "", value)));
  return element("div", "", element("p", "", program.program), element("dl", "", ...cells));
}

function queueList({ queue }) {
  if (!queue.length) return [quiet("No program is connected.")];
  const kinds = Object.keys(KINDS).filter((kind) => queue.some(({ done }) => kind in done));
  return [...queue.map(queueEntry), ...kinds.map((kind) => element("p", "quiet", KINDS[kind]))];
}
