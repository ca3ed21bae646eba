// The page with the scaling law of the runs whose names match a filter, and its forecast.

import { addressParams, updateAddress } from "../address.js";
import { getData } from "../api.js";
import { emptyNote, h, render, section, table } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";

export function scalingPage(poll) {
  const inputs = { filter: addressParams().get("filter") ?? "", flops: addressParams().get("flops") ?? "" };
  const chart = h("div.card.law");
  const body = h("div");
  const tools = h("div.tools", field("filter", "Filter by name"), field("flops", "Forecast for flops, as 1e18"));
  const element = h("div", h("div.heading", h("h1", "Scaling"), tools), chart, body);
  let shownSvg;

  function field(name, placeholder) {
    const onchange = (event) => {
      inputs[name] = event.target.value;
      updateAddress(inputs);
      poll();
    };
    return h("input", { type: "search", placeholder, value: inputs[name], onchange });
  }

  async function refresh() {
    const query = { filter: inputs.filter };
    const flops = Number(inputs.flops);
    if (flops >= 1 && flops <= 1e40) query.flops = flops;
    const law = await getData("scaling", query);
    chart.hidden = !law.chart;
    if (law.chart && law.chart !== shownSvg) {
      shownSvg = law.chart;
      chart.replaceChildren(new DOMParser().parseFromString(law.chart, "image/svg+xml").documentElement);
    }
    render(body, law, () => [
      law.problem ? emptyNote(law.problem) : findings(law),
      law.notes?.map((note) => h("p.quiet", note)),
    ]);
  }

  return { title: "Scaling", element, refresh };
}

/** Return the sections that report a fit: the forecast, the law's constants, each budget's best size, and a check. */
function findings(law) {
  const { optimal, left_out: check } = law;
  const lowestPoints = law.isoflop.map(({ flops, parameters, loss }) => [
    flops.toPrecision(3),
    parameters ? formatNumber(Math.round(parameters)) : "outside its runs",
    formatNumber(loss),
  ]);
  const formula = `L = E + A / parameters^alpha + B / tokens^beta, from ${formatCount(law.runs, "run")}`;
  return [
    optimal && section(`The best run for ${optimal.flops.toPrecision(3)} flops`, estimatesTable(optimal)),
    section(formula, estimatesTable(law)),
    lowestPoints.length > 0 &&
      section("The lowest point of each budget", table(["Flops", "Parameters", "Loss"], lowestPoints)),
    check &&
      h(
        "p",
        `Fitted without the ${check.runs} largest runs, it misses them by ${(100 * check.largest_error).toFixed(1)}% at most.`,
      ),
  ];
}

/** Return a table with a row for each of the estimates that has an interval. */
function estimatesTable(estimates) {
  const rows = Object.entries(estimates.intervals).map(([name, ends]) => [
    name,
    formatNumber(estimates[name]),
    ends.map(formatNumber).join(" to "),
  ]);
  return table(["", "Estimate", "95% interval"], rows);
}
