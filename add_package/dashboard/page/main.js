// Asks for the state every second, and shows it.

const PAUSE_MS = 1000;
// This outlasts the server's own wait for Redis, whose error says more.
const TIMEOUT_MS = 15000;

function summary({ hosts, workers, redis }) {
  const live = (things) => things.filter((thing) => thing.state !== "lost").length;
  const lost = workers.length - live(workers);
  const counts = `${counted(live(hosts), "host")}, ${counted(live(workers), "worker")}`;
  return `${counts}${lost ? ` (${lost} lost)` : ""}, Redis at ${redis}`;
}

function tabs({ clusters = [] }) {
  return clusters.length < 2 ? [] : clusters.map(({ name, label, is_shown }) => {
    const query = new URLSearchParams(location.search);
    query.set("cluster", name);
    const link = element("a", "", label);
    link.href = `?${query}`;
    if (is_shown) link.ariaCurrent = "page";
    return link;
  });
}

function show(state) {
  const fill = (id, children) => patch(document.getElementById(id), children);
  const reveal = (id, isShown) => { document.getElementById(id).hidden = !isShown; };
  const text = (words) => [document.createTextNode(words)];
  const isTrouble = Boolean(state.error) && !state.has_ended;
  document.getElementById("verdict").classList.toggle("trouble", isTrouble);
  fill("clusters", tabs(state));
  fill("verdict", text(state.error ?? state.verdict));
  fill("summary", text(state.error ? "Trying again every second" : summary(state)));
  reveal("progress", state.programs);
  reveal("failures", state.errors?.length);
  reveal("cluster", !state.error);
  if (state.programs) {
    fill("programs", programs(state));
    fill("errors", state.errors.map(errorNote));
  }
  if (state.error) return;
  fill("hosts", state.hosts.map((host) => hostCard(host, state.workers)));
  fill("timeline", timeline(state));
  fill("board", tileMap(state));
  fill("queue", queueList(state));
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

// A hidden page asks for nothing, and the masters then send no timelines.
async function refresh() {
  try {
    if (!document.hidden) show(await fetchState());
  } finally {
    setTimeout(refresh, PAUSE_MS);
  }
}

refresh();
