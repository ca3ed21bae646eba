"""How long a run of a million steps takes to open in the dashboard.

The run is real: a loop reports the built-in loop's metrics through `Context`, with a checkpoint every 1% of its steps
and one spike in the loss. Each round starts a new `outlast dashboard`, so nothing is in its memory (the files are in
the system's cache), and a new page in headless Chromium. The time runs from asking for the run's address to the frame
after its charts are drawn. "again" is a second page on the same server. The other contender is the same run without
its `columns` cache. A round fails if the spike is not in what the page was sent.
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import OUTLAST, Figures, alternate, print_table, pss

SPIKE = 40.0


def main_loop(ctx) -> None:
    steps = ctx.params["steps"]
    for step in range(1, steps + 1):
        loss = SPIKE if step == steps // 3 else 2 + 8 / step**0.3 + random.gauss(0, 0.1)
        metrics = {"loss": loss, "grad_norm": random.lognormvariate(0, 0.2), "skipped": 0}
        counts = {"lr": 3e-4 * (1 - step / steps), "tokens": 4096 * step, "epoch": 3 * step / steps}
        due = ctx.checkpoint_due(step, last=step == steps)
        ctx.report(step, metrics | counts, checkpoint={"step": step} if due else None)


def open_once(browser, folder: Path, steps: int) -> Figures:
    with subprocess.Popen([*OUTLAST, "dashboard", folder, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url, figures = re.search(r"http://\S+", server.stdout.readline())[0], {}
            for label in ("first, s", "again, s"):
                page = browser.new_page(viewport={"width": 1400, "height": 1000})
                page.set_default_timeout(300_000)
                began = time.perf_counter()
                with page.expect_response(re.compile("/api/dashboard/curves")) as curves:
                    page.goto(f"{url}#run={folder.name}")
                page.wait_for_selector('[data-metric="loss"] canvas')
                page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
                figures[label] = time.perf_counter() - began
                loss = curves.value.json()["series"]["loss"]
                assert loss["steps"][-1] == steps and loss["steps"][loss["values"].index(SPIKE)] == steps // 3
                page.close()
            return figures | {"server, MB": pss(server.pid) / 1e6}
        finally:
            server.terminate()


def main() -> None:
    from playwright.sync_api import sync_playwright

    import outlast

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("Chromium is not installed: see .ci/browser.sh")
    with tempfile.TemporaryDirectory() as scratch:
        cached, bare = Path(scratch, "cached"), Path(scratch, "bare")
        job = {
            "entrypoint": f"{Path(__file__).absolute()}:main_loop",
            "params": {"steps": options.steps},
            "checkpoint": {"every": f"{options.steps // 100}steps"},
        }
        assert outlast.run(job, dir=cached, display=outlast.Display()).state == "completed"
        shutil.copytree(cached, bare, ignore=shutil.ignore_patterns("columns"))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
            folders = {"outlast": cached, "without the cache": bare}
            contenders = {name: partial(open_once, browser, path, options.steps) for name, path in folders.items()}
            print_table(f"Opening {options.steps:,} steps", alternate(contenders, options.rounds))


if __name__ == "__main__":
    main()
