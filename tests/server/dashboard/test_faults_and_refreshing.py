"""What the pages say of faults and of data, and what they leave alone while they refresh."""

import json
import re
import time

import pytest
from playwright.sync_api import expect
from support.gated import gated_job, release
from support.pages import chart, refreshed, tab
from support.runs import outlast, status_when, write_job
from support.service import small_job

from outlast.server.dashboard.local import local_app


def tile(page, label):
    return page.locator(".tile", has=page.get_by_text(label, exact=True))


def test_a_killed_run_shows_its_loss_and_its_fault_at_its_last_sign_of_life(
    tmp_path, page, serve, shared_template, start_command, run_job
):
    job, run = gated_job(tmp_path, 40, holds=[(1, 15)], name="killed"), tmp_path / "runs" / "killed"
    command = start_command("run", write_job(tmp_path, job), "--dir", run)
    status_when(run, lambda status: status["step"] == 15)
    command.kill()
    command.wait()
    killed = time.time()

    page.goto(serve(local_app(str(run.parent))))
    expect(page.locator("tbody tr")).to_contain_text("interruptedNone is saved.15")
    page.get_by_role("link", name="killed").click()
    expect(tile(page, "Step")).to_have_text("Step15none is saved")
    expect(tile(page, "Goodput")).to_contain_text("Goodput0.0%")
    expect(page.locator(".lane .fault")).to_have_attribute("title", re.compile("15 steps lost"))
    said, shown = outlast("status", run).stdout, page.locator(".notice:visible").all_inner_texts()
    assert "interrupted at step 15" in said and "1 lost" in said
    assert shown == re.findall("Note: (.*)", said) and "It reached step 15, and none is saved." in shown

    time.sleep(max(0, killed + 3.1 - time.time()))
    status = run_job(job, dir=run).status()
    lost = status["attempts"][0]
    assert lost["lost_steps"] == 15 and lost["last_seen"] < killed + 3 < lost["ended"]
    expect(page.locator("h1 .pill")).to_have_text("completed")
    when = page.evaluate("time => new Date(1000 * time).toLocaleString('sv-SE')", lost["last_seen"])
    expect(page.locator(".lane .fault")).to_have_attribute("title", re.compile(f"{when}\n.*15 steps lost"))
    fault, first, second = (each.bounding_box() for each in [page.locator(".fault"), *page.locator(".attempt").all()])
    assert abs(fault["x"] + fault["width"] / 2 - first["x"] - first["width"]) < 4 and fault["x"] + 30 < second["x"]
    expect(tab(page, "Events").locator("tr", has_text="15 steps lost")).to_contain_text(when)


@pytest.fixture
def two_on_one_path(tmp_path, run_job):
    """Two runs whose settings are the same, with the file changed between them."""
    job = small_job(tmp_path, evals={"val": {"every": "2steps"}})
    job["evals"]["asks"] = {"type": "generate", "prompts": ["Hello"], "max_new_tokens": 1}
    run_job(job | {"name": "a"}, dir=tmp_path / "runs/a")
    with (tmp_path / "train.jsonl").open("a") as file:
        print(json.dumps({"prompt": "More?", "completion": "Yes."}), file=file)
    return run_job(job | {"name": "b"}, dir=tmp_path / "runs/b")


def test_other_data_is_a_difference_an_unjudged_eval_says_so_and_error_bars_are_whole(
    tmp_path, page, serve, two_on_one_path
):
    url = serve(local_app(str(tmp_path / "runs")))
    page.goto(f"{url}#compare=a&compare=b")
    expect(page.locator("tr:has(.setting)")).to_have_text(
        [re.compile(r"content of data.train\d+ examples.*hash.*hash"), re.compile("what evals.val scores")]
    )

    page.goto(f"{url}#run=b&tab=Answers")
    expect(page.locator("tbody tr")).to_contain_text("Hello")
    page.get_by_label("Wrong only").check()
    expect(page.get_by_role("tabpanel")).to_have_text("This eval does not judge answers as right or wrong.")

    tab(page, "Curves")
    expect(chart(page, "val/loss").locator("canvas")).to_be_visible()
    refreshed(page)
    first, last = (result for result in two_on_one_path.status()["evals"] if result["name"] == "val")
    # The heights of the orange at each of the two steps, in pixels, and that of the plot.
    (top, bottom), (last_top, last_bottom), height = chart(page, "val/loss").evaluate("""figure => {
        const [canvas, over] = ["canvas", ".u-over"].map((each) => figure.querySelector(each));
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d", { willReadFrequently: true });
        copy.drawImage(canvas, 0, 0);
        const column = (share) => {
            const x = over.offsetLeft + share * over.clientWidth;
            const { data } = copy.getImageData(x - 1, over.offsetTop, 3, over.clientHeight);
            const rows = [...data.keys()].filter((i) => i % 4 == 0 && data[i] > data[i + 2] + 99 && data[i + 3] > 99);
            return [rows[0] / 12, rows.at(-1) / 12];
        };
        return [column(0.5), column(1), over.clientHeight];
    }""")
    assert min(top, last_top) > 1 and max(bottom, last_bottom) < height - 2, "no bar reaches an edge"
    first_middle, last_middle = (
        (it["spread"]["loss"]["low"] + it["spread"]["loss"]["high"]) / 2 for it in (first, last)
    )
    apart = abs(last_top + last_bottom - top - bottom) / 2 / abs(last_middle - first_middle)
    interval = last["spread"]["loss"]
    assert last_bottom - last_top == pytest.approx((interval["high"] - interval["low"]) * apart, rel=0.25)
    assert last_bottom - last_top > 10, "it is longer than its point is wide"


def test_a_loss_that_is_nan_is_marked_and_the_address_holds_the_view(tmp_path, page, serve, run_job):
    # The first is in a full segment, which is read from its cache.
    job = gated_job(tmp_path, 4000, name="long", evals={}, checkpoint={}, params={"nan": [7, 4000]})
    run_job(job, dir=tmp_path / "runs/long")
    run_job(gated_job(tmp_path, 3, name="short"), dir=tmp_path / "runs/short")
    assert list(tmp_path.glob("runs/long/attempts/1/columns/*"))
    page.goto(serve(local_app(str(tmp_path / "runs"))))

    def sent():
        address = page.evaluate("location.href")
        page.goto("about:blank")
        page.goto(address)

    page.get_by_role("searchbox").fill("lon")
    page.locator("th").get_by_role("button", name="Loss").click()
    sent()
    expect(page.get_by_role("searchbox")).to_have_value("lon")
    expect(page.locator("[aria-sort=ascending]")).to_have_text("Loss")
    expect(page.locator("tbody tr")).to_have_text([re.compile("long.*NaN")])

    page.get_by_role("link", name="long").click()
    marks, loss = chart(page, "loss").locator(".nan"), chart(page, "loss")
    expect(marks).to_have_count(2)
    assert [mark.get_attribute("title")[-10:] for mark in marks.all()] == [" at step 7", "step 4,000"]
    expect(loss.locator(".latest")).to_have_text("NaN")
    expect(tile(page, "Loss")).to_contain_text("NaN")
    box = loss.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 50, steps=3)
    page.mouse.up()
    zoom = page.get_by_role("button", name=re.compile("^Steps ")).inner_text()
    loss.get_by_role("button", name="log").click()
    page.get_by_label("Smoothing").fill("0.04")
    tab(page, "Logs")
    page.get_by_placeholder("Filter lines").fill("nothing like it")
    sent()
    expect(page.get_by_role("tabpanel")).to_have_text("No line matches.")
    tab(page, "Curves")
    expect(page.get_by_role("button", name=zoom)).to_be_visible()
    expect(loss.get_by_role("button", name="log")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_label("Smoothing")).to_have_value("0.04")
    expect(marks).to_have_count(0)


SELECT = "element => getSelection().selectAllChildren(element)"
SELECTED = "getSelection().toString()"


def test_a_refresh_keeps_scrolling_selection_and_filter_in_the_list_and_the_log(
    tmp_path, page, serve, start_job, run_job
):
    job = gated_job(tmp_path, 40, holds=[(1, 10), (1, 30)], name="live", params={"lines": 100})
    running = start_job(job, dir=(run := tmp_path / "runs/live"))
    status_when(run, lambda status: status["step"] == 10)
    page.set_viewport_size({"width": 500, "height": 900})
    page.goto(url := serve(local_app(str(run.parent))))
    page.get_by_role("searchbox").fill("live")
    page.locator("a.name").evaluate(SELECT)
    page.locator(".scrolls").evaluate("element => element.scrollLeft = 120")
    run_job(gated_job(tmp_path, 1, name="live too"), dir=tmp_path / "runs/live too")
    expect(page.locator("a.name")).to_have_text(["live too", "live"])
    assert (page.evaluate(SELECTED), page.locator(".scrolls").evaluate("element => element.scrollLeft")) == (
        "live",
        120,
    )
    expect(page.get_by_role("searchbox")).to_have_value("live")

    page.goto(f"{url}#run=live&tab=Logs&lines=line")
    expect(page.locator(".line")).to_have_count(1000)
    line = page.get_by_text("step 2 line 5", exact=True)
    refreshed(page)
    line.scroll_into_view_if_needed()
    line.evaluate(SELECT)
    place = line.bounding_box()["y"] - page.locator(".log").bounding_box()["y"]
    release(tmp_path, 1, 10)
    expect(page.locator(".line").last).to_contain_text("step 30 line 99")  # more than the server sends at once
    assert page.evaluate(SELECTED) == "step 2 line 5"
    assert line.bounding_box()["y"] - page.locator(".log").bounding_box()["y"] == pytest.approx(place, abs=2)
    expect(page.get_by_placeholder("Filter lines")).to_have_value("line")
    release(tmp_path, 1, 30)
    running.result()


def test_the_answers_being_read_stay_when_newer_ones_come_and_their_address_has_the_step(
    tmp_path, page, serve, run_job
):
    asks = {
        "type": "generate",
        "prompts": ["A long question. " * 9 + "\n" * 30],
        "max_new_tokens": 1,
        "every": "2steps",
    }
    job = small_job(tmp_path, name="a", evals={"asks": asks})
    run = run_job(job, dir=tmp_path / "runs/whole")
    # Its journal is then given to the page in two parts, as a live run's is.
    journal = sorted((tmp_path / "runs/whole/journal").iterdir())
    cut = next(e["number"] for e in run.events() if e["text"].startswith("eval asks of step 2 completed"))
    for entry in journal[cut:]:
        entry.rename(tmp_path / entry.name)
    page.goto(serve(local_app(str(tmp_path / "runs"))) + "#run=whole&tab=Answers")
    answer = page.locator(".answer").first
    answer.evaluate("element => element.scrollTop = 50")
    answer.evaluate(SELECT)
    for entry in journal[cut:]:
        (tmp_path / entry.name).rename(entry)
    expect(page.get_by_label("Step").locator("option")).to_have_text(["2", "4"])
    refreshed(page)
    expect(page.get_by_label("Step")).to_have_value("2")
    assert answer.evaluate("element => element.scrollTop") == 50 and "A long question." in page.evaluate(SELECTED)
    page.reload()
    expect(page.get_by_label("Step")).to_have_value("2")


def test_rollouts_are_shown_with_their_rewards(tmp_path, page, serve, run_job):
    job = small_job(tmp_path, exports={})
    job["train"] |= {"rewards": [{"match": "last_number"}], "generations": 3, "max_new_tokens": 2}
    kept = list(run_job(job, dir=tmp_path / "runs/a").rollouts())
    page.goto(serve(local_app(str(tmp_path / "runs"))) + "#run=a")
    expect(chart(page, "reward").locator("canvas")).to_be_visible()
    expect(tab(page, "Rollouts").locator("tbody tr")).to_have_count(3)
    expect(page.locator("th")).to_have_text(["answer", "finished", "advantage", "reward", "reward/last_number"])
    page.get_by_role("button", name="Previous").click()
    page.reload()
    expect(page.get_by_role("tabpanel").locator(".notice")).to_contain_text(kept[2]["rows"][0]["input"])
