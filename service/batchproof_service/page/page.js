// Following the server: its models, whether it answers, and whether it wants a key.

const POLL_SECONDS = 2;

const byId = (id) => document.getElementById(id);
const panels = new Map();
let models = [];
let driftByModel = new Map();
let heardAt = null;
let polls = 0;
let nextPoll;

// Only the latest poll draws, and schedules the next.
async function poll() {
  const turn = ++polls;
  clearTimeout(nextPoll);
  const listing = await get("v1/models").catch((error) => ({ error }));
  // Without it the list still works, and claims nothing about drift.
  const drift = listing.error ? {} : await get("v1/drift").catch(() => ({}));
  if (turn !== polls) return;
  showConnection(listing.error);
  if (!listing.error) {
    ({ models } = listing);
    driftByModel = new Map(drift.models?.map((found) => [found.model_name, found]));
    for (const panel of panels.values()) panel.serverAnswers();
    await showModels();
  }
  // Asking again with a refused key would only fill the server's log.
  if (turn === polls && listing.error?.status !== 401) nextPoll = setTimeout(pollIfSeen, 1000 * POLL_SECONDS);
}

function pollIfSeen() {
  if (!document.hidden) poll();
}

function showConnection(error) {
  const locked = error?.status === 401;
  if (!error) heardAt = new Date();
  const asking = locked && byId("unlock").hidden;
  byId("unlock").hidden = !locked;
  if (asking) byId("key").focus();
  byId("models").hidden = locked;
  document.body.classList.toggle("stale", Boolean(error));
  const age = heardAt ? ` What is shown is from ${heardAt.toLocaleTimeString()}.` : "";
  const trouble = locked ? key && "The server refused this key." : error && `${error.message}${age} Trying again.`;
  redraw(byId("status"), trouble ?? "", (text) => (text ? [text] : []));
}

// The address names the model that is shown, so it can be shared, and survives a reload.
const addressOf = (name) => `#${new URLSearchParams({ model: name })}`;
const chosenName = () => new URLSearchParams(location.hash.slice(1)).get("model");

async function showModels() {
  if (!chosenName() && models.length) history.replaceState(null, "", addressOf(models[0].name));
  const name = chosenName();
  redraw(byId("list"), [name, models, [...driftByModel.values()].map(({ model_version, verdict }) => [model_version, verdict])], () => (models.length ? models.map(drawLink) : ["There are no models yet."]));
  if (!name) return;
  if (!panels.has(name)) panels.set(name, new Panel(name));
  const panel = panels.get(name);
  if (!panel.node.isConnected) byId("chosen").replaceChildren(panel.node);
  await panel.follow(models.find((entry) => entry.name === name));
}

function drawLink(entry) {
  const { name, serving, problems } = entry;
  const waiting = soundAndWaiting(entry);
  const drift = driftByModel.get(name);
  const judged = serving && drift?.model_version === serving.model_version;
  const facts = [
    serving ? ["quiet", `serving version ${serving.model_version}`] : ["bad", "not served"],
    ...(judged ? [[VERDICT_STYLES[drift.verdict], VERDICT_BADGES[drift.verdict]]] : []),
    ...(waiting.length ? [["quiet", `${versionsNamed(waiting)} waiting`]] : []),
    ...Object.keys(problems).map((version) => ["bad", whatIsWrong(entry, version)]),
  ];
  const link = element("a", "", name, ...facts.map(([style, text]) => element("small", style, text)));
  return Object.assign(link, { href: addressOf(name), ariaCurrent: name === chosenName() ? "page" : null });
}

// A link cannot carry the key, so the page fetches the text and shows it.
async function showDocument(path) {
  const indented = (text) => (path.endsWith(".json") ? JSON.stringify(JSON.parse(text), null, 2) : text);
  byId("document").querySelector("pre").textContent = await fetchText(path).then(indented, (error) => error.message);
  byId("document").showModal();
}

for (const link of document.querySelectorAll("header a")) {
  link.href = ROOT + link.getAttribute("href");
  link.onclick = (event) => {
    if (!key && byId("unlock").hidden) return;
    event.preventDefault();
    showDocument(link.dataset.text);
  };
}
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  keepKey(byId("key").value.trim());
  poll();
};
window.onhashchange = showModels;
document.onvisibilitychange = pollIfSeen;
poll();
