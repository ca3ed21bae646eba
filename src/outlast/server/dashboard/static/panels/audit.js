// The panel with what `outlast audit` last found: rows whose answers may be wrong, and prompts with several answers.

import { getData } from "../api.js";
import { emptyNote, h, render, section, table } from "../dom.js";
import { formatCount, formatNumber, formatValue, rowPlace } from "../format.js";

export function auditPanel(run) {
  const element = h("div");

  async function refresh({ path }) {
    const audit = await getData("audit", { run });
    render(element, audit, () => {
      if (!audit.suspects) return emptyNote("To look for wrong answers, run ", h("code", `outlast audit ${path}`));
      return [suspectsSection(audit), audit.conflicts.length > 0 && conflictsSection(audit)];
    });
  }

  return { element, refresh };
}

const text = (value) => h("td", h("div.answer", formatValue(value ?? "–")));
const placeCell = (row) => h("td.breaks", { title: row.file }, rowPlace(row));

function leftOutNote(shown, total) {
  return (
    shown < total && h("p.caption", `For all ${formatNumber(total)}, run `, h("code", "outlast audit --json"), ".")
  );
}

function suspectsSection({ step, rows, likely, suspects, all_suspects: total }) {
  const hasSuggestions = suspects.some((suspect) => suspect.suggested);
  const cells = suspects.map((suspect) => [
    h("span", suspect.suspicion.toFixed(2), suspect.likely && h("span.tag", "likely")),
    h("td.breaks", { title: suspect.file }, rowPlace(suspect), suspect.held_out && h("small.below", "held out")),
    ...[suspect.input, suspect.answer, suspect.prediction].map(text),
    ...(hasSuggestions ? [text(suspect.suggested)] : []),
  ]);
  const headings = [
    "Suspicion",
    "Row",
    "Input",
    "Given answer",
    "Model's answer",
    ...(hasSuggestions ? ["Suggested"] : []),
  ];
  return section(
    `Likely wrong: ${formatNumber(likely)} of ${formatCount(rows, "row")}, by step ${formatNumber(step)}`,
    [suspects.length ? table(headings, cells) : emptyNote("No row is suspect."), leftOutNote(suspects.length, total)],
  );
}

function conflictsSection({ conflicts, all_conflicts: total }) {
  const cells = conflicts.flatMap(({ input, rows }) =>
    rows.map((row, index) => [index ? "" : text(input), placeCell(row), text(row.answer)]),
  );
  return section(`Equal prompts with different answers: ${formatNumber(total)}`, [
    table(["Input", "Row", "Answer"], cells),
    leftOutNote(conflicts.length, total),
  ]);
}
