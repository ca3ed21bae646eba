// The panel with what a run's processes printed. It follows the newest lines until the reader scrolls back.

import { addressParams, updateAddress } from "../address.js";
import { getData } from "../api.js";
import { emptyNote, h, render } from "../dom.js";
import { formatClock, formatDateTime, formatNumber } from "../format.js";

const MAX_HELD_LINES = 8000;
const MAX_FILTER_LENGTH = 200;

export function logsPanel(run, poll) {
  const oninput = () => {
    updateAddress({ lines: search.value });
    poll();
  };
  const value = addressParams().get("lines")?.slice(0, MAX_FILTER_LENGTH) ?? "";
  const search = h("input", {
    type: "search",
    placeholder: "Filter lines",
    maxLength: MAX_FILTER_LENGTH,
    value,
    oninput,
  });
  const element = h("div.card.log", { tabIndex: 0 });
  let shownLines = [];
  let shownFilter = null;

  async function refresh() {
    const contains = search.value;
    const { lines, total } = await getData("logs", { run, contains });
    if (contains !== search.value) return; // The refresh for the new filter follows at once.
    const hasSelection = !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    const isFollowing = isAtEnd && !hasSelection;
    // The server sends only the newest lines, and a reader who has scrolled back may be among the older ones.
    if (!isFollowing && shownFilter === search.value && lines.length) {
      const firstNewNumber = Math.min(lines[0].number, lines.at(-1).number);
      const olderLines = shownLines.filter((line) => line.number < firstNewNumber);
      if (olderLines.length < MAX_HELD_LINES) shownLines = [...olderLines, ...lines];
    } else {
      shownLines = lines;
    }
    shownFilter = search.value;
    render(element, [shownLines, shownFilter], () => [
      !total && emptyNote(search.value ? "No line matches." : "Nothing has been printed."),
      total > shownLines.length &&
        emptyNote(
          `${formatNumber(shownLines.length)} of ${formatNumber(total)} lines. For all, run `,
          h("code", "outlast logs"),
          ".",
        ),
      shownLines.map(lineElement),
    ]);
    if (isFollowing) {
      requestAnimationFrame(() => {
        element.scrollTop = element.scrollHeight;
      });
    }
  }

  return { element, tools: h("div.tools", search), refresh };
}

function lineElement({ time, source, text, number }) {
  const withoutTerminalCodes = text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");
  const clock = h("span.quiet", { title: formatDateTime(time) }, formatClock(time));
  return h("div.line", { key: number }, clock, h("span.source", source), h("span", withoutTerminalCodes));
}
