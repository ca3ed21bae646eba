// The scaling law of the runs whose names match, and its forecast.

import { address, remember } from "./address.js";
import { get } from "./api.js";
import { empty, fill, h, section, table } from "./dom.js";
import { count, number } from "./text.js";

export function scalingPage(poll) {
  const asked = { filter: address().get("filter") ?? "", flops: address().get("flops") ?? "" };
  const field = (name, placeholder) =>
    h("input", {
      type: "search",
      placeholder,
      value: asked[name],
      onchange: (event) => ((asked[name] = event.target.value), remember(asked), poll()),
    });
  const [chart, body] = [h("div.card.law"), h("div")];
  const tools = h("div.tools", field("filter", "Filter by name"), field("flops", "Forecast for flops, as 1e18"));
  const element = h("div", h("div.heading", h("h1", "Scaling"), tools), chart, body);
  let drawn;

  async function refresh() {
    const flops = Number(asked.flops);
    const law = await get("scaling", { filter: asked.filter, ...(flops >= 1 && flops <= 1e40 && { flops }) });
    chart.hidden = !law.chart;
    if (law.chart && law.chart !== drawn)
      chart.replaceChildren(new DOMParser().parseFromString((drawn = law.chart), "image/svg+xml").documentElement);
    fill(body, law, () => [
      law.problem ? empty(law.problem) : findings(law),
      law.notes?.map((note) => h("p.quiet", note)),
    ]);
  }

  return { title: "Scaling", element, refresh };
}

function findings({ optimal, left_out: left, ...law }) {
  const estimates = (values) =>
    table(
      ["", "Estimate", "95% interval"],
      Object.entries(values.intervals).map(([key, ends]) => [key, number(values[key]), ends.map(number).join(" to ")]),
    );
  const lowest = law.isoflop.map(({ flops, parameters, loss }) => [
    flops.toPrecision(3),
    parameters ? number(Math.round(parameters)) : "outside its runs",
    number(loss),
  ]);
  return [
    optimal && section(`The best run for ${optimal.flops.toPrecision(3)} flops`, estimates(optimal)),
    section(`L = E + A / parameters^alpha + B / tokens^beta, from ${count(law.runs, "run")}`, estimates(law)),
    lowest.length > 0 && section("The lowest point of each budget", table(["Flops", "Parameters", "Loss"], lowest)),
    left &&
      h("p", `Fitted without the ${left.runs} largest runs, it misses them by ${(100 * left.largest_error).toFixed(1)}% at most.`),
  ];
}
