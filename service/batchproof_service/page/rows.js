// Making up rows for a model: a typical one for the form, and random ones for the proof.

const MOST_PLACES = 24;
const WORDS = "the a my new card loan was never came paid late early and today".split(" ");

const pick = (items) => items[Math.floor(Math.random() * items.length)];
const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
const isFloat = (datatype) => datatype.startsWith("FP");
// Export finds the masks only of an open length. A mask of zeros would hide the whole row, except
// for PyTorch's padding masks, which mark what to hide.
const isMask = (name) => /(?<!padding_)mask/i.test(name);

// How to choose: a number in standard deviations from the mean, a place among shares, a text.
const TYPICAL = {
  deviation: () => 0,
  place: (shares) => shares.indexOf(Math.max(...shares)),
  length: (shortest) => Math.max(shortest, 4),
  text: () => "The card never came.",
  query: () => "Where is my new card?",
};
const RANDOM = {
  deviation: normal,
  place(shares) {
    let left = Math.random() * shares.reduce((sum, share) => sum + share, 0);
    return Math.max(0, shares.findIndex((share) => (left -= share) < 0));
  },
  length: (shortest) => shortest + Math.floor(Math.random() * MOST_PLACES),
  text: (length) => Array.from({ length }, () => pick(WORDS)).join(" "),
  query: () => RANDOM.text(3),
};

function makeRow(model, choose) {
  if (model.image) return randomImage();
  if (model.table) return tableRow(model, choose);
  const { shortest = 1, longest = 1, masks = [] } = model.length ?? {};
  const length = Math.min(longest, choose.length(shortest));
  if (model.tokenizer) return model.text?.pairs ? [choose.query(), choose.text(length)] : choose.text(length);
  const fill = ([size, ...rest], cell) =>
    (size === undefined ? cell() : Array.from({ length: size < 0 ? length : size }, () => fill(rest, cell)));
  return Object.fromEntries(model.inputs.map(({ name, shape, datatype }) => {
    const number = () => (masks.includes(name) || isMask(name) ? 1 : anyNumber(datatype, choose));
    return [name, fill(shape.slice(1), datatype === "BOOL" ? () => Boolean(number()) : number)];
  }));
}

function tableRow({ table, inputs, columnStats }, choose) {
  const owners = inputs.flatMap((input) => Array(input.shape.slice(1).reduce((a, b) => a * b, 1)).fill(input));
  const cell = ({ kind, categories, index_into: entries }, seen, { name, datatype }) => {
    if (categories) return categories[choose.place(seen?.shares ?? categories.map(() => 1))];
    if (kind === "category") return null; // All its values were too rare to be named.
    if (seen) return seen.missing === 1 ? null : numberLike(seen, datatype, choose);
    if (isMask(name)) return 1;
    return entries ? choose.place(Array(Math.min(entries, 256)).fill(1)) : anyNumber(datatype, choose);
  };
  return Object.fromEntries(table.columns.map((column, index) =>
    [column.name, cell(column, columnStats[index], owners[index])]));
}

function anyNumber(datatype, choose) {
  return isFloat(datatype) ? Number(choose.deviation().toPrecision(4)) : choose.place([1, 1]);
}

function numberLike({ mean = 0, std = 0, low = 0, high = 0 }, datatype, choose) {
  const value = Math.min(high, Math.max(low, mean + std * choose.deviation()));
  // Whole ends suggest a count. Between 0 and 1, only a flag has the variance mean (1 - mean).
  const fraction = low === 0 && high === 1 && std ** 2 < 0.99 * mean * (1 - mean);
  const whole = !isFloat(datatype) || (Number.isInteger(low) && Number.isInteger(high) && !fraction);
  if (whole) return Math.round(value);
  if (!std) return Number(value.toPrecision(7));
  const decimals = 2 - Math.floor(Math.log10(std)); // enough for three digits of the spread
  return Number(value.toFixed(Math.min(100, Math.max(0, decimals))));
}
