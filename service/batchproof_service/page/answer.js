// One row's answer: its outputs, its doubts, its reasons, and every digit.

function drawAnswer(model, { predictions: [answer], model_version: version }) {
  const digits = Object.entries(answer).map(([name, value]) => `${name}: ${exactly(value)}`);
  return [
    ...drawOutputs(model, answer),
    ...doubts(model, answer).map((text) => element("p", "doubt", text)),
    ...(answer.explained ? drawReasons(model, answer) : []),
    element("details", "", element("summary", "", `Every digit, from version ${version}`), element("pre", "", digits.join("\n"))),
  ];
}

function drawOutputs({ table, prediction: named, outputs }, answer) {
  if (table && !table.imported) return drawPrediction(table, answer);
  const others = (kept) => outputs.filter(kept).flatMap(({ name }) => drawOutput(name, answer[name]));
  if (!named) return others(() => true);
  const probabilities = answer.class_probabilities ?? answer.class_scores ?? answer.probabilities;
  const about = { target: "prediction", classes: named.classes, threshold: named.threshold && [named.positive, named.threshold] };
  const drawn = drawPrediction(about, { prediction: answer.prediction, probabilities });
  if (named.form === "alone") return drawn;
  return [...drawn.slice(0, named.form === "first" ? 1 : 0), ...others(({ name }) => name !== named.output), ...drawn.slice(1)];
}

// With every digit that the server sent.
const headline = (name, value) => element("p", "headline", `${name}: `, element("b", "", String(value)));

function drawPrediction({ target, classes, threshold }, { prediction, probabilities }) {
  const parts = [headline(target, prediction)];
  if (probabilities) parts.push(...drawRanked(Object.entries(probabilities)));
  if (threshold) {
    const [positive, least] = threshold;
    const [from, here] = apart(least, probabilities[classes[positive]]);
    parts.push(element("p", "quiet", `The model answers “${classes[positive]}” from a probability of ${from}, and this row's is ${here}.`));
  }
  return parts;
}

function drawOutput(name, output) {
  const values = [output].flat(Infinity);
  if (values.length === 1) return [headline(name, values[0])];
  const title = element("p", "headline", name, element("span", "quiet", ` ${counted(values.length, "value")}`));
  const scores = !name.includes("embedding") && output.every((value) => typeof value === "number");
  if (scores) return [title, ...drawRanked(values.map((value, place) => [`[${place}]`, value]))];
  const first = values.slice(0, MOST_SHOWN).map((value) => readable(value)).join(", ");
  return [title, element("p", "", values.length > MOST_SHOWN ? `${first}, …` : first)];
}

// The largest first, as percentages if they are probabilities.
function drawRanked(entries) {
  const values = entries.map(([, value]) => value);
  const shares = values.every((value) => value >= 0) && Math.abs(values.reduce((a, b) => a + b, 0) - 1) < 1e-3;
  const shown = entries.toSorted(([, a], [, b]) => b - a).slice(0, MOST_SHOWN);
  const lines = shown.map(([label, value]) => [label, value, shares ? percent(value) : readable(value)]);
  return [drawBars(lines, shares ? 1 : 0), ...theRest(entries)];
}

function doubts({ length }, { unseen, out_of_range: far, truncated, unpaired }) {
  return [
    unseen?.length && `A category that training never saw: ${listed(unseen)}.`,
    far?.length && `Far outside training's range: ${listed(far)}.`,
    truncated && `The text was over the model's limit of ${counted(length.longest, "token")}, and lost its end.`,
    unpaired && "This was one text alone. If the model is a reranker, give it a pair.",
  ].filter(Boolean);
}
