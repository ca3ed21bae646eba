// What only a team's server has: who is signed in, what they may do to a run, and the administrator's page.

import { link } from "./address.js";
import { ask, key, save } from "./api.js";
import { fill, h, section, table } from "./dom.js";
import { count, span } from "./text.js";

const signed = (seconds) => (seconds < 0 ? `−${span(-seconds)}` : span(seconds));
const roles = (account) => ["admin", "trusted", "revoked"].filter((role) => account[role]);

/** The header's part. A dashboard with no accounts leaves it empty. */
export async function refreshAccount(element) {
  const me = key.get() && (await ask("me").catch((error) => (error.status === 404 ? null : Promise.reject(error))));
  fill(
    element,
    me,
    () =>
      me && [
        me.admin && h("a", { href: link({ team: "" }) }, "Team"),
        h("b", me.name),
        h("span.quiet", { title: `${span(me.reserved_seconds)} reserved` }, `${signed(me.balance_seconds)} left`),
      ],
  );
}

/** Cancel and Requeue. A refusal stays beside them until the next try. */
export function runActions(id, poll) {
  const [buttons, refusal] = [h("div.tools"), h("pre.notice.failed", { hidden: true, role: "alert" })];
  const act = (what, body) => async (event) => {
    event.preventDefault();
    if (what === "cancel" && !confirm("Cancel this run? It saves first, and can be requeued.")) return;
    const problem = await ask(`runs/${id}/${what}`, body(event.target)).then(
      () => "",
      (error) => (error.status ? error.message : Promise.reject(error)),
    );
    Object.assign(refusal, { hidden: !problem, textContent: problem });
    poll();
  };
  const requeue = (label, budget, required) =>
    h(
      "form.tools",
      { onsubmit: act("requeue", (form) => ({ time: form.time.value.trim() || null })) },
      h(
        "label.quiet",
        "Total time",
        h("input", { type: "text", name: "time", size: 7, placeholder: budget, required }),
      ),
      h("button", label),
    );

  function refresh({ run, state, position, cancelled, freed, settings: { budget } }) {
    fill(
      buttons,
      [run, state, Boolean(position), cancelled, freed, budget],
      () =>
        run && [
          position && requeue("Change", budget.time, true),
          ["stopped", "failed", "out_of_budget"].includes(state) &&
            !freed &&
            requeue("Requeue", budget.time, state === "out_of_budget"),
          ["queued", "running"].includes(state) &&
            h("button", { disabled: cancelled, onclick: act("cancel", () => ({})) }, "Cancel"),
        ],
    );
  }

  return { buttons, refusal, refresh };
}

export function exportButton(run, name) {
  const onclick = async () => save((await ask(`runs/${run}/exports/${encodeURIComponent(name)}`, {})).path);
  return h("button", { onclick, ariaLabel: `Download ${name}` }, "Download");
}

export function teamPage() {
  const element = h("div");

  async function refresh() {
    const team = await ask("team");
    const { slots, holders, accounts } = team;
    const held = holders.flatMap((holder) => holder.slots).length;
    const amounts = ["budget", "charged", "reserved", "balance"];
    const holder = ({ run, name, user, slots }) => [
      slots.join(", "),
      user,
      h("a.name", { href: link({ run }) }, name, h("small", run)),
    ];
    const account = (each) => [
      h(
        "span",
        each.name,
        roles(each).map((role) => h("span.tag", role)),
      ),
      ...amounts.map((amount) => signed(each[`${amount}_seconds`])),
    ];
    fill(element, team, () => [
      h("div.heading", h("h1", "Team")),
      section(
        `${held} of ${count(slots, "slot")} held`,
        table(
          ["Slots", "Owner", "Run"],
          holders.map(holder),
          holders.map(({ run }) => run),
        ),
      ),
      section(
        "Accounts",
        table(
          ["User", "Budget", "Charged", "Reserved", "Balance"],
          accounts.map(account),
          accounts.map(({ name }) => name),
        ),
      ),
    ]);
  }

  return { title: "Team", element, refresh };
}
