// Values as people read them. Names come from users' files, so they enter the page only as text.

const MOST_SHOWN = 10;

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

// Unlike `:focus`, this holds while the user is in another window, such as a terminal.
const focusIn = (node) => (node.contains(document.activeElement) ? document.activeElement : null);

// Redraws `node` only if `data` has changed, so that a poll keeps the selection. If a link had the
// focus, the new link to the same place takes it.
const drawn = new WeakMap();
function redraw(node, data, draw) {
  const state = exactly(data);
  if (drawn.get(node) === state) return;
  drawn.set(node, state);
  const focused = focusIn(node)?.href;
  node.replaceChildren(...draw(data));
  [...node.querySelectorAll("a")].find(({ href }) => href === focused)?.focus({ preventScroll: true });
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

// A whole number may be a class or a code, so it keeps every digit and gets no commas.
function readable(value, digits = 4) {
  if (value === null || value === undefined) return "missing";
  if (typeof value !== "number" || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-4 || size >= 1e15) return Number(value.toPrecision(digits)).toExponential();
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

// Two values, with enough digits that they look the same only if they are.
function apart(one, other) {
  let digits = 4;
  while (digits < 17 && one !== other && readable(one, digits) === readable(other, digits)) digits++;
  return [readable(one, digits), readable(other, digits)];
}

// Rounding never makes a share look impossible or certain.
function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.999) return ">99.9%";
  return `${(100 * share).toFixed(1)}%`;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const listed = (names) => new Intl.ListFormat("en-GB").format(names);
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

// Lines of [label, value, text], on one axis that holds 0 and `reach`.
function drawBars(lines, reach = 0) {
  const values = lines.map(([, value]) => value);
  const low = Math.min(0, ...values);
  const place = (value) => (value - low) / (Math.max(reach, ...values) - low || 1);
  return element("div", "bars", ...lines.flatMap(([label, value, text]) => [
    element("span", "", label),
    bar(value < 0 ? "against" : "now", place(Math.min(0, value)), place(Math.max(0, value))),
    element("span", "figure", text),
  ]));
}

function theRest({ length }) {
  return length > MOST_SHOWN ? [element("p", "quiet", `“Every digit” has ${length - MOST_SHOWN} more.`)] : [];
}
