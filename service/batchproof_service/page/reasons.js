// A row's reasons: a sentence for the person whom it is about, and then the figures.

const MOST_SETTLED = 4; // An estimate stops trying there.
const UNNAMED = new Map([["(unseen)", "new to the model"], ["(rare)", "a rare value"]]);

// The server's summary says which reasons count, and which can be set beside their typical value.
function drawReasons({ table }, { prediction, reasons, explained, reasons_summary: summary }) {
  const { class: named, estimate } = summary;
  const byColumn = new Map(reasons.map((reason) => [reason.column, reason]));
  const [moved, main] = [summary.counted, summary.main].map((columns) => columns.map((column) => byColumn.get(column)));
  const clauses = (sign) => main
    .filter(({ contribution }) => Math.sign(contribution) === sign)
    .map((reason) => clause(reason, summary.comparable.includes(reason.column)));
  // A positive class is explained even where it is not the answer.
  const answered = table.positive === undefined || prediction === named;
  const sentence = named === null
    ? whatMoved(table.target || explained.score, clauses(1), clauses(-1))
    : whatCounted(table.target, named, clauses(1), clauses(-1), answered);
  const largest = moved.toSorted((a, b) => Math.abs(b.contribution) - Math.abs(a.contribution));
  const shown = [...new Set([...main, ...largest])].slice(0, MOST_SHOWN);
  const [here, there] = apart(explained.at_row, explained.at_reference);
  const score = named === null ? explained.score : explained.score.replace(/ of (.*)/s, " of “$1”");
  return [
    element("h4", "", estimate ? "Estimated reasons" : "Reasons"),
    element("p", "sentence", estimate && moved.length ? `By an estimate, ${sentence}` : capitalised(sentence)),
    ...(estimate && moved.length ? [element("p", "doubt", howSure(explained))] : []),
    element("p", "quiet", `The ${score} is ${here} for this row, and ${there} for the reference: ${explained.reference}.${moved.length ? " The bars share out the difference." : " Change a value to see what it does."}`),
    drawBars(moved.filter((reason) => shown.includes(reason)).map((reason) => reasonLine(reason, estimate))),
    ...theRest(moved),
  ];
}

function reasonLine(reason, estimate) {
  const { column, contribution, error } = reason;
  const figure = `${estimate ? "≈ " : ""}${contribution > 0 ? "+" : ""}${readable(contribution, 3)}`;
  return [
    element("span", "", wrappable(column), element("small", "quiet", ` ${ownValue(reason)}`)),
    contribution,
    element("span", "", figure, ...(error ? [element("small", "quiet", ` ± ${readable(error, 2)}`)] : [])),
  ];
}

function whatCounted(target, named, towards, against, answered) {
  const answer = target ? `${target} being “${named}”` : `“${named}”`;
  const told = (clauses, side) =>
    (clauses.length > 1 ? `main reasons ${side} are that ${listed(clauses)}.` : `main reason ${side} is that ${clauses[0]}.`);
  if (towards.length && !answered) return `the answer is not “${named}”, but what counts most towards it is that ${listed(towards)}.`;
  if (towards.length) return `the ${told(towards, `for ${answer}`)}`;
  const nothing = `nothing in this row counts much more towards ${answer} than is typical.`;
  return against.length ? `${nothing} The ${told(against, "against it")}` : nothing;
}

function whatMoved(name, up, down) {
  const ways = Object.entries({ up, down })
    .filter(([, clauses]) => clauses.length)
    .map(([way, clauses]) => `${way} mainly because ${listed(clauses)}`);
  return ways.length ? `the predicted ${name} is pushed ${ways.join(", and ")}.` : `nothing in this row moves the predicted ${name} much from what is typical.`;
}

// The row's own value keeps the seven digits that float32 holds.
const ownValue = ({ value }) => UNNAMED.get(value) ?? quoted(value, readable(value, 7));
const quoted = (value, text) => (typeof value === "string" ? `“${text}”` : text);

function clause(reason, comparable) {
  const { column, value, reference } = reason;
  const typical = quoted(reference, apart(value, reference)[1]);
  return `${column} is ${ownValue(reason)}${comparable ? ` (typically ${typical})` : ""}`;
}

function howSure({ settled }) {
  if (settled === undefined) return "The error of these estimates is not known, so their order may be wrong.";
  const sure = ["No reason is sure of its place", "Only the first reason is sure of its place"][settled];
  return `Each ± is one standard error. ${sure ?? `The first ${Math.min(settled, MOST_SETTLED)} are sure of their places`}.`;
}
