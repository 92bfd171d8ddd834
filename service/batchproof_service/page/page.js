"use strict";
// Names come from users' files, so text enters the page through textContent alone.

const PROOF_ROWS = 24;
const MOST_FIELDS = 100;
const MOST_PLACES = 24;
const WORDS = "the a my new card loan was never came paid late early and today".split(" ");
// Behind a proxy the page may be at /prefix, where a relative path would lose the prefix.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
let key = "";

const pick = (items) => items[Math.floor(Math.random() * items.length)];
const round = (value) => Number(value.toPrecision(4));

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

async function call(path, body) {
  const response = await fetch(ROOT + path, {
    method: body ? "POST" : "GET",
    headers: key ? { authorization: `Bearer ${key}` } : {},
    body: body && JSON.stringify(body),
  });
  document.getElementById("unlock").hidden = response.status !== 401;
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// Runs `work`, and shows its text or its error in `output`.
async function show(output, work) {
  output.classList.remove("bad", "good");
  try {
    output.textContent = await work();
  } catch (error) {
    output.textContent = error.message;
    output.classList.add("bad");
  }
}

// A row like those that the model has seen or, if it has no columns, tensors of the right shapes.
function generateRow(model, stats) {
  const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  if (model.table) {
    const datatypes = model.inputs.flatMap(({ shape, datatype }) => Array(shape.slice(1).reduce((a, b) => a * b, 1)).fill(datatype));
    const draw = ({ categories, index_into: entries }, seen, datatype) => {
      let left = Math.random();
      if (categories) return seen ? categories[seen.shares.findIndex((share) => (left -= share) < 0)] ?? null : pick(categories);
      if (entries) return Math.floor(left * entries);
      const float = datatype.startsWith("FP");
      if (!seen) return float ? round(normal()) : pick([0, 1]);
      const { mean = 0, std = 0, low = 0, high = 0 } = seen;
      return (float ? round : Math.round)(Math.min(high, Math.max(low, mean + std * normal())));
    };
    return Object.fromEntries(model.table.columns.map((column, index) => {
      const value = draw(column, stats.columns[index], datatypes[index]);
      return [column.name, value ?? (model.table.imported ? column.categories[0] : null)];
    }));
  }
  const { shortest = 1, longest = 1 } = model.length ?? {};
  const length = Math.min(longest, shortest + Math.floor(Math.random() * MOST_PLACES));
  if (model.tokenizer) return Array.from({ length }, () => pick(WORDS)).join(" ");
  const fill = ([size, ...rest], datatype, mask) => {
    if (size !== undefined) return Array.from({ length: size < 0 ? length : size }, () => fill(rest, datatype, mask));
    if (mask && !datatype.startsWith("FP")) return datatype === "BOOL" ? true : 1;
    return datatype.startsWith("FP") ? round(normal()) : pick(datatype === "BOOL" ? [false, true] : [0, 1]);
  };
  return Object.fromEntries(model.inputs.map((input) => [input.name, fill(input.shape.slice(1), input.datatype, model.length?.masks?.includes(input.name))]));
}

// Adds the form's fields, and returns a function that reads the row from them.
function addFields(parent, model, example) {
  const labelled = (name, field) => {
    parent.appendChild(element("label", name)).append(field);
    return field;
  };
  if (model.tokenizer) {
    const area = labelled("A text", element("textarea", "", { rows: 3, value: example }));
    const second = labelled("A second text, for a pair", element("input"));
    return () => (second.value ? [area.value, second.value] : area.value);
  }
  if (!model.table || model.table.columns.length > MOST_FIELDS) {
    const area = labelled("One row, as JSON", element("textarea", "", { rows: 5, value: JSON.stringify(example) }));
    return () => JSON.parse(area.value);
  }
  const fields = model.table.columns.map(({ name, categories, missing = true }) => {
    const field = labelled(name, categories ? element("select") : element("input", "", { placeholder: missing ? "missing" : "required" }));
    if (categories) field.append(...categories.map((text) => new Option(text, text)), ...(missing ? [new Option("(missing)", "")] : []));
    field.value = example[name] ?? "";
    return [name, field];
  });
  return () => Object.fromEntries(fields.map(([name, field]) => [name, field.value]));
}

function describeAnswer(model, answer) {
  if (!model.table || model.table.imported) return JSON.stringify(answer.prediction);
  const lines = Object.entries(answer.probabilities ?? {}).map(([label, p]) => `  ${label}: ${p}`);
  return [`${model.table.target}: ${answer.prediction}`, ...lines].join("\n");
}

async function prove(predict, rows) {
  // Two numbers print the same only if they have the same bits, once -0 is told from 0.
  const bits = (answer) => JSON.stringify(answer, (_, value) => (Object.is(value, -0) ? "-0" : value));
  const alone = [];
  for (const row of rows) alone.push(bits((await predict([row]))[0]));

  const groups = [[], [], []];
  rows.forEach((_, index) => pick(groups)[pick(["push", "unshift"])](index));
  const sent = groups.filter((group) => group.length);
  const answers = await Promise.all(sent.map((group) => predict(group.map((index) => rows[index]))));
  const changed = sent.flatMap((group, g) => group.filter((index, at) => bits(answers[g][at]) !== alone[index]));
  if (changed.length) throw new Error(`${changed.length} of ${rows.length} rows changed with their batch.`);
  return `All ${rows.length} rows have the same bits alone and in groups of ${sent.map((g) => g.length).join(", ")}.`;
}

function drawDrift(section, { drift, columns, norms }) {
  const fixed = (value) => value?.toFixed(2) ?? "";
  const percent = (value) => (value === undefined ? "" : `${(100 * value).toFixed(1)}%`);
  const line = (tag, cells, className = "") => {
    const row = element("tr", "", { className });
    row.append(...cells.map((cell) => element(tag, cell)));
    return row;
  };
  const findings = [...drift.columns, ...drift.norms.map((norm) => ({ ...norm, name: `${norm.name} (batch norm)` }))];
  const lines = findings.sort((a, b) => b.flagged - a.flagged).map((f) => line(
    "td",
    [f.name, fixed(f.shift), fixed(f.spread_ratio), percent(f.missing_rate), percent(f.unseen_rate), f.flagged ? "drifted" : "ok"],
    f.flagged ? "bad" : "",
  ));
  const header = line("th", ["Column", "Shift", "Spread", "Missing", "Unseen", ""]);
  section.querySelector(".drift").replaceChildren(...(lines.length ? [header, ...lines] : []));
  section.querySelector(".drift-rows").textContent =
    !columns.length && !norms.length ? "This model has no statistics to compare with."
      : !drift.rows ? "No traffic yet."
        : `From ${drift.rows} recent rows. Shift is in training's standard deviations; spread is a ratio.`;
}

async function drawModel({ name, serving: model, problems }) {
  const section = document.getElementById("model").content.firstElementChild.cloneNode(true);
  const part = (selector) => section.querySelector(selector);
  part("h2").textContent = name;
  part(".problems").append(...Object.entries(problems).map(([n, why]) => element("p", `Version ${n} is not served. ${why}`)));
  if (!model) {
    part(".panels").remove();
    return section;
  }
  part(".promise").textContent = `${model.arithmetic} arithmetic on ${model.device}: ${model.promise}.`;
  part(".identity").textContent = `Version ${model.model_version}, hash ${model.model_hash}`;

  const path = `v1/models/${encodeURIComponent(name)}/versions/${model.model_version}`;
  const predict = async (instances) => (await call(`${path}:predict`, { instances })).predictions;
  const stats = await call(`${path}/stats`);
  if (model.inputs.some(({ shape }) => shape.includes(-1, 1))) {
    const { length, tokenizer } = await call(`${path.replace("v1", "v2")}/config`);
    Object.assign(model, { length, tokenizer });
  }
  const refresh = async () => drawDrift(section, await call(`${path}/stats`));
  drawDrift(section, stats);
  setInterval(() => document.hidden || refresh().catch(() => {}), 5000);

  const readRow = addFields(part(".fields"), model, generateRow(model, stats));
  part(".row").onsubmit = async (event) => {
    event.preventDefault();
    await show(part(".answer"), async () => describeAnswer(model, (await predict([readRow()]))[0]));
  };
  part(".prove").onclick = async ({ target }) => {
    target.disabled = true;
    await show(part(".proof"), async () => {
      const text = await prove(predict, Array.from({ length: PROOF_ROWS }, () => generateRow(model, stats)));
      await refresh();
      part(".proof").classList.add("good");
      return text;
    });
    target.disabled = false;
  };
  return section;
}

function drawPage() {
  return show(document.getElementById("status"), async () => {
    const { models } = await call("v1/models");
    document.getElementById("models").replaceChildren(...await Promise.all(models.map(drawModel)));
    return models.length ? "" : "There are no models yet.";
  });
}

document.getElementById("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = document.getElementById("key").value;
  drawPage();
};
for (const link of document.querySelectorAll("header a")) link.href = ROOT + link.getAttribute("href");
drawPage();
