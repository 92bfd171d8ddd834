// Values as people read them. Names come from users' files, so they enter the page only as text.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// A name that may wrap after its underscores, and not only in the middle of a word.
const wrappable = (name) => element("span", "", ...name.split(/(?<=_)/).flatMap((part) => [part, element("wbr")]));

// A bar between two fractions of its track.
function bar(className, from, to) {
  const fill = element("i", className);
  Object.assign(fill.style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
  return element("span", "track", fill);
}

// Redraws `node` only if `data` has changed, so that a poll keeps the focus and the selection.
const drawn = new WeakMap();
function redraw(node, data, draw) {
  const state = exactly(data);
  if (drawn.get(node) !== state) node.replaceChildren(...draw(data));
  drawn.set(node, state);
}

// JSON in which two numbers look the same only if they have the same bits.
function exactly(value) {
  if (Array.isArray(value)) return `[${value.map(exactly).join(", ")}]`;
  if (value && typeof value === "object") {
    const pairs = Object.entries(value).map(([key, item]) => `${exactly(key)}: ${exactly(item)}`);
    return `{${pairs.join(", ")}}`;
  }
  if (Object.is(value, -0)) return "-0.0";
  return typeof value === "string" ? JSON.stringify(value) : String(value);
}

function readable(value) {
  if (value === null || value === undefined) return "missing";
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e15)) return value.toExponential(2);
  const digits = size < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", { ...digits, useGrouping: size >= 10000 });
}

// Rounding never makes a share look impossible or certain.
function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.999) return ">99.9%";
  return `${(100 * share).toFixed(1)}%`;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const listed = (names) => new Intl.ListFormat("en-GB").format(names);
