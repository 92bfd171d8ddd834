// One model's part of the page. It lasts as long as the tab, whatever becomes of the model.

class Panel {
  node = document.getElementById("panel").content.firstElementChild.cloneNode(true);
  #typed = new Map();
  #model = null; // the version that the form was made for
  #form = null;

  constructor(name) {
    this.#part("h2").textContent = name;
    this.#part("form").oninput = () => this.#withdraw(".answer");
    this.#part("form").onsubmit = (event) => {
      event.preventDefault();
      this.#ask(event.submitter?.value ?? "predict");
    };
    this.#part(".reset").onclick = () => {
      this.#typed.clear();
      this.#withdraw(".answer");
      this.#makeForm();
    };
    this.#part(".prove").onclick = () =>
      this.#fill(".proof", async () => [element("p", "good", await prove(this.#model))]);
  }

  // Catches up with the model's entry in the server's list. It has none once it is deleted.
  async follow(entry) {
    const serving = entry?.serving;
    redraw(this.#part(".identity"), entry, drawIdentity);
    this.#part(".work").hidden = !serving || !this.#model;
    if (!serving) return this.#withdraw(".trouble");
    const same = ["model_version", "model_hash"].every((field) => serving[field] === this.#model?.[field]);
    if (!same) this.#withdraw(".answer", ".proof");
    try {
      const stats = await get(`v1/${versionPath(serving)}/stats`);
      if (!same) await this.#adopt(serving, stats);
      showDrift(this.#part(".drift"), stats.drift);
      this.#part(".drift").hidden = this.#part(".work").hidden = false;
      this.#part(".trouble").textContent = "";
    } catch (error) {
      this.#part(".drift").hidden = true;
      this.#part(".trouble").textContent = `This model's statistics could not be read. ${error.message}`;
    }
  }

  serverAnswers() {
    for (const note of this.node.querySelectorAll(".unreachable")) {
      note.replaceWith(element("p", "quiet", "The server answers again. Send this once more."));
    }
  }

  async #adopt(serving, stats) {
    const open = serving.inputs.some(({ shape }) => shape.includes(-1, 1));
    const { length, tokenizer } = open ? await get(`v2/${versionPath(serving)}/config`) : {};
    this.#model = { ...serving, length, tokenizer, columnStats: stats.columns };
    this.#part("[value=explain]").hidden = !serving.table || serving.table.named === false;
    this.#makeForm();
  }

  #makeForm() {
    const { ariaLabel, selectionStart, selectionEnd } = focusIn(this.#part(".fields")) ?? {};
    this.#form = makeForm(this.#model, this.#typed);
    this.#part(".note").textContent = this.#form.note;
    this.#part(".fields").replaceChildren(...this.#form.fields.map(({ node }) => node));
    const focused = [...this.#part(".fields").querySelectorAll("[aria-label]")].find((control) => control.ariaLabel === ariaLabel);
    focused?.focus({ preventScroll: true });
    focused?.setSelectionRange?.(selectionStart, selectionEnd);
  }

  async #ask(verb) {
    const model = this.#model;
    for (const { control } of this.#form.fields) control.ariaInvalid = null;
    const options = { prompt_name: this.#form.prompt?.(), summarize: verb === "explain" };
    await this.#fill(".answer", async () => {
      const drawn = drawAnswer(model, await post(`v1/${modelPath(model.name)}:${verb}`, [this.#form.read()], options));
      return this.#form.beside?.(drawn) ?? drawn;
    });
    if (this.#part(".answer").hasChildNodes()) this.#part(".answer").scrollIntoView({ block: "nearest" });
  }

  // Shows what `work` draws, or its error, unless the question was withdrawn in the meantime.
  async #fill(selector, work) {
    const waiting = element("p", "quiet", "Waiting for the server…");
    this.#part(selector).replaceChildren(waiting);
    try {
      waiting.replaceWith(...await work());
    } catch (error) {
      const { column, text } = inPlainWords(error.message);
      if (waiting.parentNode) this.#field(column)?.control.setAttribute("aria-invalid", "true");
      waiting.replaceWith(element("p", error.unreachable ? "bad unreachable" : "bad", text));
    }
  }

  #withdraw(...selectors) {
    for (const selector of selectors) this.#part(selector).replaceChildren();
  }

  #field(name) {
    return this.#form.fields.find((field) => field.name === name);
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

const soundAndWaiting = ({ waiting, problems }) => waiting.filter((version) => !(version in problems));
const versionsNamed = (numbers) => `version${numbers.length > 1 ? "s" : ""} ${listed(numbers)}`;

// A problem that is with no one version has the key "promoted".
function whatIsWrong({ serving }, version) {
  if (version === "promoted") return "the promotion is broken";
  return `version ${version} ${version === serving?.model_version ? "has a problem" : "is broken"}`;
}

function drawIdentity(entry) {
  if (!entry) return [element("p", "bad", "The server has no model of this name now.")];
  const { serving, promoted } = entry;
  const problems = Object.entries(entry.problems).map(([version, why]) =>
    element("p", "bad", `${capitalised(whatIsWrong(entry, version))}. ${why}`));
  if (!serving) return [element("p", "bad", "No version is served."), ...problems];
  const role = promoted === serving.model_version ? ", which is promoted." : promoted ? `. Version ${promoted} is promoted.` : ".";
  const waiting = soundAndWaiting(entry);
  const queue = waiting.length ? ` Waiting to be promoted: ${versionsNamed(waiting)}.` : "";
  const precision = serving.arithmetic === "exact" ? ` at ${serving.precision} precision` : "";
  return [
    element("p", "version", element("b", "", `Version ${serving.model_version}`), role + queue),
    element("p", "promise", `${capitalised(serving.arithmetic)} arithmetic${precision}, on ${serving.device}: ${serving.promise}.`),
    ...[`Hash ${serving.model_hash}`, ...serving.notes].map((text) => element("p", "quiet", text)),
    ...problems,
  ];
}
