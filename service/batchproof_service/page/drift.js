// Drift: what the answers and each column were when the model was made, and what they are now.

const MOST_CATEGORIES = 4;
const VERDICT_STYLES = { ok: "good", drifted: "bad", "not judged": "quiet" };
const VERDICT_BADGES = { ok: "no drift", drifted: "drifted", "not judged": "drift not judged" };

const hasDrifted = ({ verdict }) => verdict === "drifted";

// Fills the fixed parts of `root`, so that what the user unfolded stays open.
function showDrift(root, { verdict, summary, rows, columns, outputs, norms }) {
  const others = columns.filter((finding) => !hasDrifted(finding));
  const part = (selector) => root.querySelector(selector);
  redraw(part(".verdict"), [verdict, summary], () => [element("span", verdict === "not judged" ? "" : VERDICT_STYLES[verdict], summary)]);
  part(".own-rows").hidden = rows > 0;
  redraw(part(".outputs"), outputs, drawFindings);
  redraw(part(".drifted"), columns.filter(hasDrifted), drawFindings);
  showFolded(part(".others"), others, counted(others.length, others.length < columns.length ? "other column" : "column"));
  showFolded(part(".norms"), norms, `Inside the model: ${counted(norms.length, "batch-norm layer")}`);
}

function showFolded(details, findings, title) {
  const tally = Object.keys(VERDICT_STYLES).flatMap((verdict) => {
    const { length } = findings.filter((finding) => finding.verdict === verdict);
    return length ? [`${length} ${verdict}`] : [];
  });
  details.hidden = !findings.length;
  redraw(details.querySelector("summary"), `${title} (${tally.join(", ")})`, (text) => [text]);
  redraw(details.querySelector(".findings"), findings, drawFindings);
}

function drawFindings(findings) {
  return findings.map(({ name, verdict, summary, then, now }) => element(
    "div",
    "finding",
    element("p", "", element("b", "", name), " ", element("span", VERDICT_STYLES[verdict], verdict)),
    element("p", "", summary),
    ...(then && now ? [element("div", "bars", ...(then.shares ? sharesPicture : spreadPicture)(then, now).flat())] : []),
  ));
}

// Each bar spans a standard deviation on either side of its mean.
function spreadPicture(then, now) {
  const sides = Object.entries({ then, now }).filter(([, { mean }]) => Number.isFinite(mean));
  const ends = ({ mean, std }) => [mean - (std ?? 0), mean + (std ?? 0)];
  const all = sides.flatMap(([, side]) => ends(side));
  const low = Math.min(...all);
  const width = Math.max(...all) - low;
  const lines = sides.map(([when, side]) => [
    element("span", "", when === "then" ? "before" : "now"),
    bar(when, ...ends(side).map((end) => (width ? (end - low) / width : 0.5))),
    element("span", "figure", readable(side.mean) + (Number.isFinite(side.std) ? ` ± ${readable(side.std)}` : "")),
  ]);
  return [...lines, ...missingLine(then, now)];
}

// The categories whose shares moved most.
function sharesPicture(then, now) {
  const [before, after] = [then, now].map(({ shares }) => new Map(Object.entries(shares ?? {})));
  const moves = [...new Set([...before.keys(), ...after.keys()])]
    .map((name) => [name, before.get(name) ?? 0, after.get(name) ?? 0])
    .filter(([, was, is]) => was || is)
    .sort(([, a, b], [, c, d]) => Math.abs(d - c) - Math.abs(b - a));
  return [...moves.slice(0, MOST_CATEGORIES).map((move) => shareLine(...move)), ...missingLine(then, now)];
}

const missingLine = (then, now) =>
  (then.missing || now.missing ? [shareLine("(missing)", then.missing ?? 0, now.missing ?? 0)] : []);

const shareLine = (name, was, is) => [
  element("span", "", name),
  element("span", "pair", bar("then", 0, was), bar("now", 0, is)),
  element("span", "figure", `${percent(was)} → ${percent(is)}`),
];
