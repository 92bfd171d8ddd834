// Checking the promise: the same rows, alone and in groups, must give the same bits.

const PROOF_ROWS = 24;

async function prove(model) {
  const predict = async (rows) => (await post(`v1/${versionPath(model)}:predict`, rows)).predictions.map(exactly);
  const rows = Array.from({ length: PROOF_ROWS }, () => JSON.stringify(makeRow(model, RANDOM)));
  const alone = [];
  for (const row of rows) alone.push(...await predict([row]));

  const groups = [[], [], []];
  rows.forEach((_, index) => pick(groups)[pick(["push", "unshift"])](index));
  const sent = groups.filter((group) => group.length);
  const answers = await Promise.all(sent.map((group) => predict(group.map((index) => rows[index]))));
  const changed = sent.flatMap((group, g) => group.filter((index, at) => answers[g][at] !== alone[index]));
  if (changed.length) throw new Error(`${changed.length} of ${rows.length} rows changed with their batch.`);
  const sizes = listed(sent.map((group) => String(group.length)));
  return `All ${rows.length} rows have the same bits alone and in groups of ${sizes}.`;
}
