// The administrator's page: who holds the server's slots, and every user's budget.

import { link } from "../address.js";
import { callApi } from "../api.js";
import { h, render, section, table } from "../dom.js";
import { formatBalance, formatCount } from "../format.js";

export function teamPage() {
  const element = h("div");

  async function refresh() {
    const team = await callApi("team");
    render(element, team, () => [h("div.heading", h("h1", "Team")), slotsSection(team), accountsSection(team)]);
  }

  return { title: "Team", element, refresh };
}

function slotsSection({ slots, holders }) {
  const heldCount = holders.flatMap((holder) => holder.slots).length;
  const rows = holders.map(({ run, name, user, slots }) => [
    slots.join(", "),
    user,
    h("a.name", { href: link({ run }) }, name, h("small", run)),
  ]);
  const runIds = holders.map((holder) => holder.run);
  return section(`${heldCount} of ${formatCount(slots, "slot")} held`, table(["Slots", "Owner", "Run"], rows, runIds));
}

function accountsSection({ accounts }) {
  const rows = accounts.map((account) => {
    const roles = ["admin", "trusted", "revoked"].filter((role) => account[role]);
    const roleTags = roles.map((role) => h("span.tag", role));
    const amounts = ["budget", "charged", "reserved", "balance"].map((name) => account[`${name}_seconds`]);
    return [h("span", account.name, roleTags), ...amounts.map(formatBalance)];
  });
  const names = accounts.map((account) => account.name);
  return section("Accounts", table(["User", "Budget", "Charged", "Reserved", "Balance"], rows, names));
}
