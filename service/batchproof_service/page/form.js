// The fields for one row. `typed` holds what the user entered, by field, and outlives any version.

const MOST_FIELDS = 200;

// Returns the form's `note` and `fields`, and `read`, which gives the row as JSON. A text model's
// may have `prompt`, which gives the name of the prompt that was chosen. An image's has `beside`,
// which puts it next to a drawn answer.
function makeForm(model, typed) {
  if (model.image) return imageForm(typed);
  const start = makeRow(model, TYPICAL);
  if (model.tokenizer) return textForm(model, start, typed);
  const note = model.columnStats.length
    ? "The form starts from a typical row: each number's mean, rounded, and the commonest category."
    : "This model has no statistics, so the form starts from made-up values.";
  const byColumn = model.table && model.table.columns.length <= MOST_FIELDS;
  return { note, ...(byColumn ? columnForm(model, start, typed) : jsonForm(start, typed)) };
}

function textForm({ text, outputs }, start, typed) {
  const [note, ...labels] = text?.pairs
    ? ["This reranker scores how well a document answers a query. A higher score is a better match.", "Query", "Document"]
    : outputs.some(({ name }) => name.includes("embedding"))
      ? ["This embedder turns a text into a vector. Texts that mean much the same get vectors that lie close.", "Text"]
      : ["Give one text, or two if the model was made for pairs, such as a query and a document.", "Text", "Second text (optional)"];
  const texts = labels.map((label, index) => textField(label, "textarea", [start].flat()[index] ?? "", typed));
  const read = () => {
    const [first, second] = texts.map((field) => field.value());
    return JSON.stringify(second || text?.pairs ? [first, second] : first);
  };
  const prompt = Object.keys(text?.prompts ?? {}).length ? promptField(text, typed) : null;
  return { note, fields: prompt ? [prompt, ...texts] : texts, read, prompt: prompt?.value };
}

function promptField({ prompts, default_prompt: usual = "" }, typed) {
  const name = "Prompt before the text";
  const options = Object.entries(prompts).map(([key, text]) => new Option(`${key}: “${text}”`, key));
  const list = element("select", "wide", ...(usual ? [] : [new Option("(none)", "")]), ...options);
  list.value = Object.hasOwn(prompts, typed.get(name)) ? typed.get(name) : usual;
  return makeField(name, list, () => list.value, typed);
}

function jsonForm(start, typed) {
  const field = textField("One row, as JSON", "textarea", exactly(start), typed);
  const read = () => {
    try {
      JSON.parse(field.value());
    } catch {
      throw new Error("This is not JSON. Check its brackets, commas and double quotes, or reset it.");
    }
    return field.value();
  };
  return { fields: [field], read };
}

function columnForm({ table, columnStats }, start, typed) {
  const fields = table.columns.map((column, index) => {
    const text = String(start[column.name] ?? "");
    return column.categories || column.kind === "category" ? categoryField(column, text, typed) : numberField(column, columnStats[index], text, typed);
  });
  const read = () => JSON.stringify(Object.fromEntries(fields.map((field) => [field.name, field.value()])));
  return { fields, read };
}

function makeField(name, control, value, typed) {
  const node = element("div", "field", element("label", "", wrappable(name), control));
  control.ariaLabel = name;
  node.oninput = () => typed.set(name, value());
  return { name, node, control, value };
}

function textField(name, tag, start, typed) {
  const control = Object.assign(element(tag), { value: typed.get(name) ?? start, spellcheck: false });
  return makeField(name, control, () => control.value, typed);
}

function numberField({ name, missing = true }, seen, start, typed) {
  const field = textField(name, "input", start, typed);
  field.control.placeholder = missing ? "missing" : "required";
  if (seen && seen.missing < 1) {
    field.node.append(element("small", "quiet", `${readable(seen.low ?? 0)} to ${readable(seen.high ?? 0)}`));
  }
  return field;
}

// A list of the known categories, whose last entry opens a box for any other.
function categoryField({ name, categories = [], missing = true }, start, typed) {
  const choices = missing && !categories.includes("") ? [...categories, ""] : categories;
  const options = choices.map((text) => new Option(text || "(missing)", text));
  const list = element("select", "", ...options, new Option("Other…"));
  const other = Object.assign(element("input"), { ariaLabel: `Another value for ${name}` });
  const text = typed.get(name) ?? start;
  list.selectedIndex = choices.includes(text) ? choices.indexOf(text) : choices.length;
  other.hidden = choices.includes(text);
  other.value = other.hidden ? "" : text;
  list.onchange = () => {
    other.hidden = list.selectedIndex < choices.length;
  };
  const field = makeField(name, list, () => choices[list.selectedIndex] ?? other.value, typed);
  field.node.append(other);
  return field;
}

// The server's sentence about a row, for someone who sent only one and never wrote Python.
function inPlainWords(message) {
  const [, column, problem] = message.match(/^(?:In (?:row \d+(?:, )?)?(?:column ['"](.*?)['"])?: )?(.*)$/s);
  const text = problem.replace(/(?<!')\bNone\b(?!')/g, "null");
  return { column, text: column === undefined ? text : `${column}: ${text}` };
}
