// Draws the programs and their runs: how far each is, when it will end, and the loss.

const RUN_STATES = {
  failed: "ended with errors",
  cancelled: "cancelled",
  lost: "stopped with its program",
};
// Nothing has ended for longer than this, so the row says so.
const QUIET_SECONDS = 10;
// A share by this name is the master's own. See `reporting/progress.py`.
const MASTER = "";

function duration(seconds) {
  const whole = Math.round(seconds);
  if (seconds < 0.95) return `${seconds.toFixed(1)} s`;
  if (whole < 120) return `${whole} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const amount = (run, count) => (run.unit === "B" ? size(count) : number(count));

function howFar(run) {
  const noun = run.unit === "B" ? "" : ` ${plural(run.total ?? run.done, run.unit)}`;
  if (run.failed || run.cancelled) {
    const counts = ["done", "failed", "cancelled"].filter((key) => key === "done" || run[key]);
    const parts = counts.map((key) => `${number(run[key])} ${key}`).join(", ");
    return run.total === null ? parts : `${parts} of ${number(run.total)}${noun}`;
  }
  const total = run.total === null ? "" : ` of ${amount(run, run.total)}`;
  return `${amount(run, run.done)}${total}${noun}`;
}

function whenItEnds(run) {
  if (run.state === "finished" && run.unit === "B") return "nothing more is asked for";
  if (run.state === "finished") return `finished in ${duration(run.seconds)}`;
  if (run.state === "partial") return "done so far, but its program has stopped";
  if (run.state !== "running") return `${RUN_STATES[run.state]} after ${duration(run.seconds)}`;
  if (run.seconds_left !== null) {
    const inAll = run.seconds_left_in_all && ` (${duration(run.seconds_left_in_all)} in all)`;
    return `${duration(Math.max(run.seconds_left, 1))} left${inAll || ""}`;
  }
  const isStalled = !run.per_second && run.done + run.failed && run.quiet_seconds > QUIET_SECONDS;
  if (isStalled) return `nothing has ended for ${duration(run.quiet_seconds)}`;
  return `running for ${duration(run.seconds)}`;
}

function speed({ unit, per_second }) {
  if (!per_second) return "";
  return unit === "B" ? `${size(per_second)}/s` : `${rounded(per_second)} ${plural(2, unit)} a second`;
}

// Returns who has done what, each with its part of all that is done.
function sharesOf(run, workers) {
  const shares = Object.entries(run.shares).filter(([, count]) => count > 0).sort();
  const sum = shares.reduce((total, [, count]) => total + count, 0);
  // The workers of a cluster that has ended are not listed any more.
  const colourOf = (name, index) => workers.find((w) => w.name === name) ?? { colour: index };
  return shares.map(([name, count], index) => ({
    name: name === MASTER ? "the master" : name,
    worker: name === MASTER ? null : colourOf(name, index),
    part: count / sum,
  }));
}

function progressBar(run, shares) {
  const total = Math.max(run.total ?? 0, run.done + run.failed, 1);
  const segment = (classes, count) => {
    const made = element("div", classes);
    made.style.width = `${((100 * count) / total).toFixed(1)}%`;
    return made;
  };
  const done = shares.map(({ worker, part }) => coloured(segment("", part * run.done), worker));
  const bar = element("div", "bar", ...done, run.failed && segment("failed", run.failed) || null);
  bar.hidden = run.total === null;
  return bar;
}

function lossChart({ points, epochs }) {
  const values = points.map(([, loss]) => loss).filter((loss) => loss !== null);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  // A loss that falls tenfold would otherwise be flat for most of the picture.
  const isLog = low > 0 && high > 10 * low;
  const scale = isLog ? Math.log : (loss) => loss;
  const [end, latest] = points.at(-1);
  const x = (seconds) => ((100 * seconds) / (end || 1)).toFixed(2);
  const y = (loss) =>
    (high > low ? 97 - (94 * (scale(loss) - scale(low))) / (scale(high) - scale(low)) : 50).toFixed(2);
  const line = points.map(([seconds, loss], index) => {
    if (loss === null) return "";
    const begins = !index || points[index - 1][1] === null;
    return `${begins ? "M" : "L"}${x(seconds)} ${y(loss)}${begins ? "h0" : ""}`;
  });
  const ticks = epochs.filter(Boolean).map((seconds) => `M${x(seconds)} 0V100`);
  const now = latest === null ? "The loss is no longer a number." : `Loss ${rounded(latest, 4)}`;
  const notes = [`over ${duration(end)} of training`, isLog && "on a log scale"].filter(Boolean);
  return element(
    "figure", "loss",
    element(
      "figcaption", "", element("span", latest === null ? "state failed" : "", now),
      quiet(` ${notes.join(", ")}${ticks.length ? ". Grey lines mark the epochs." : ""}`),
    ),
    element("div", "scale", quiet(rounded(high)), quiet(rounded(low))),
    svgElement(
      "svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svgElement("path", { class: "epochs", d: ticks.join("") }),
      svgElement("path", { class: "curve", d: line.join("") }),
    ),
  );
}

function runRow(run, workers) {
  const shares = sharesOf(run, workers);
  const legend = shares.map(({ name, worker, part }) =>
    element("li", "", named(worker, `${name} ${Math.round(100 * part)}%`)));
  return element(
    "article", `run ${run.state}`,
    element(
      "div", "heading",
      element("h3", "", run.name, run.detail && quiet(` ${run.detail}`)),
      element("span", "how-far", `${howFar(run)}, `, element("span", `state ${run.state}`, whenItEnds(run))),
    ),
    progressBar(run, shares),
    element("div", "heading", element("ul", "legend", ...legend), quiet(speed(run))),
    run.loss && lossChart(run.loss),
  );
}

function programState({ state, exception, minutes_ago }) {
  if (state === "connected") return quiet("connected");
  if (state === "lost") {
    const why = "It died, or its computer is asleep or cut off.";
    return element("span", "state lost", `It fell silent ${ago(minutes_ago)}. ${why}`);
  }
  if (exception) return element("span", "state failed", `ended with ${exception} ${ago(minutes_ago)}`);
  return quiet(`ended ${ago(minutes_ago)}`);
}

function programs({ programs, workers = [] }) {
  if (!programs.length) return [quiet("Sweeps, predict, training and distributed calls will appear here.")];
  return programs.map((program) => element(
    "div", `program ${program.state}`,
    element("div", "heading", quiet(program.program), programState(program)),
    ...program.runs.map((run) => runRow(run, workers)),
  ));
}

// The tracebacks that the user has opened, so that a refresh leaves them open.
const opened = new Set();

function errorNote({ text, traceback, program, minutes_ago }) {
  const note = element("div", "error", quiet(`${program}, ${ago(minutes_ago)}\n`), element("p", "", text));
  if (traceback) {
    const details = element("details", "", element("summary", "", "Traceback"), element("pre", "", traceback));
    details.open = opened.has(traceback);
    note.append(details);
  }
  return note;
}

document.getElementById("errors").addEventListener("click", ({ target }) => {
  if (target.localName !== "summary") return;
  opened[target.parentNode.open ? "delete" : "add"](target.nextSibling.textContent);
});
