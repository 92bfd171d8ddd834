// A row's reasons: a sentence for the person whom it is about, and then the figures.

const MOST_TOLD = 4;
const LEAST_TOLD = 0.1; // of the largest contribution either way
const UNNAMED = new Map([["(unseen)", "new to the model"], ["(rare)", "a rare value"]]);

function drawReasons({ table }, { reasons, explained }) {
  // Bundles of formats 1 and 2 have no `class` or `estimate`, and give both in words.
  const named = explained.class ?? explained.score.match(/^(?:probability|score) of (.*)$/s)?.[1];
  const estimate = explained.estimate ?? explained.method.includes("fixed orders");
  const moved = reasons.filter(({ contribution }) => contribution);
  const largest = moved.toSorted((a, b) => Math.abs(b.contribution) - Math.abs(a.contribution));
  const main = largest.filter(({ contribution }) => Math.abs(contribution / largest[0].contribution) >= LEAST_TOLD);
  const sentence = named === undefined ? whatMoved(table.target || explained.score, main) : whatCounted(table.target, named, main);
  const shown = [...new Set([...moved.slice(0, MOST_TOLD), ...largest])].slice(0, MOST_SHOWN);
  const [here, there] = apart(explained.at_row, explained.at_reference);
  const score = named === undefined ? explained.score : explained.score.replace(/ of (.*)/s, " of “$1”");
  return [
    element("h4", "", estimate ? "Estimated reasons" : "Reasons"),
    element("p", "sentence", estimate ? `By an estimate, ${sentence}` : capitalised(sentence)),
    ...(estimate ? [element("p", "doubt", howSure(explained))] : []),
    element("p", "quiet", `The ${score} is ${here} for this row, and ${there} for what is typical: ${explained.reference}. The bars share out the difference.`),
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

function whatCounted(target, named, main) {
  const answer = target ? `${target} being “${named}”` : `“${named}”`;
  const towards = main.filter(({ contribution }) => contribution > 0);
  const told = (towards.length ? towards : main).slice(0, MOST_TOLD).map(clause);
  const [reasons, are] = told.length > 1 ? ["reasons", "are"] : ["reason", "is"];
  if (towards.length) return `the main ${reasons} for ${answer} ${are} that ${listed(told)}.`;
  const against = told.length ? ` The main ${reasons} against it ${are} that ${listed(told)}.` : "";
  return `nothing in this row counts much more towards ${answer} than is typical.${against}`;
}

function whatMoved(name, main) {
  const told = main.slice(0, MOST_TOLD);
  const ways = [["up", 1], ["down", -1]].flatMap(([way, sign]) => {
    const clauses = told.filter(({ contribution }) => Math.sign(contribution) === sign).map(clause);
    return clauses.length ? [`${way} mainly because ${listed(clauses)}`] : [];
  });
  return ways.length ? `the predicted ${name} is pushed ${ways.join(", and ")}.` : `nothing in this row moves the predicted ${name} from what is typical.`;
}

// The row's own value keeps the seven digits that float32 holds.
const ownValue = ({ value }) => UNNAMED.get(value) ?? quoted(value, readable(value, 7));
const quoted = (value, text) => (typeof value === "string" ? `“${text}”` : text);

function clause(reason) {
  const { column, value, reference } = reason;
  const typical = quoted(reference, apart(value, reference)[1]);
  return `${column} is ${ownValue(reason)}${value === reference ? "" : ` (typically ${typical})`}`;
}

function howSure({ settled }) {
  if (settled === undefined) return "The error of these estimates is not known, so their order may be wrong.";
  const sure = ["No reason is sure of its place", "Only the first reason is sure of its place"][settled];
  return `Each ± is one standard error. ${sure ?? `The first ${Math.min(settled, MOST_TOLD)} are sure of their places`}.`;
}
