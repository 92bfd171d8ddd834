// Talking to the server: its address, its key, and how long to wait for it.

// Behind a proxy the page may be at /prefix, where a relative path would lose the prefix.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
const KEY_SLOT = `batchproof key for ${ROOT}`;
const PATIENCE_SECONDS = { GET: 5, POST: 60 };

let key = "";
try {
  key = sessionStorage.getItem(KEY_SLOT) ?? "";
} catch {} // A browser may forbid storage. The key then lasts until a reload.

function keepKey(typed) {
  key = typed;
  try {
    sessionStorage.setItem(KEY_SLOT, key);
  } catch {}
}

async function fetchText(path, body) {
  const method = body ? "POST" : "GET";
  const headers = { "x-batchproof-check": "1" }; // so that nothing sent from here counts as traffic
  // A header holds bytes, one to a character.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const signal = AbortSignal.timeout(1000 * PATIENCE_SECONDS[method]);
  let response, text;
  try {
    response = await fetch(ROOT + path, { method, headers, body, signal, cache: "no-store" });
    text = await response.text();
  } catch {
    if (signal.aborted) throw new Error(`The server did not answer within ${PATIENCE_SECONDS[method]} seconds.`);
    throw Object.assign(new Error("The server cannot be reached."), { unreachable: true });
  }
  if (response.ok) return text;
  throw Object.assign(new Error(refusal(text, response.status)), { status: response.status });
}

function refusal(text, status) {
  try {
    const { error } = JSON.parse(text);
    if (typeof error === "string") return error;
  } catch {} // A proxy's own errors are not JSON.
  return `The server answered with status ${status}.`;
}

// An int64 has more digits than a JavaScript number holds.
const keepDigits = (_, value, context) =>
  (/^-?\d{16,}$/.test(context?.source) && !Number.isSafeInteger(value) ? BigInt(context.source) : value);

const get = async (path) => JSON.parse(await fetchText(path));

// Each row is JSON already, so what was typed arrives digit for digit.
async function post(path, rows, options = {}) {
  const others = Object.entries(options).filter(([, value]) => value).map(([name, value]) => `, "${name}": ${JSON.stringify(value)}`);
  return JSON.parse(await fetchText(path, `{"instances": [${rows.join(", ")}]${others.join("")}}`), keepDigits);
}

const modelPath = (name) => `models/${encodeURIComponent(name)}`;
const versionPath = (model) => `${modelPath(model.name)}/versions/${model.model_version}`;
