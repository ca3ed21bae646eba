"""The API page in a real browser. The `page` fixture fails on any breach of the content policy, or outside request."""

import json
import re
import subprocess

from playwright.sync_api import expect
from support.service import small_job

from outlast.server.dashboard.local import local_app

EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def operation(page, method, path):
    """Open the panel of one route, and return it."""
    panel = page.locator(f".opblock-{method}", has=page.locator(f'[data-path="{path}"]'))
    panel.locator(".opblock-summary-control").click()
    return panel


def first_example(routes):
    return re.search(r"```bash\n(.*?)```", routes.app.description, re.DOTALL)[1]


def test_the_first_example_submits_a_job_or_shows_why_it_is_refused(tmp_path, routes):
    ada = routes.user("ada")
    small_job(tmp_path)

    def run_example(model):
        script = first_example(routes).replace(EXAMPLE_MODEL, model)
        options = {"env": routes.environment("ada"), "cwd": tmp_path, "text": True, "capture_output": True}
        return subprocess.run(["bash", "-e"], input=script, **options).stdout

    refused = run_example(EXAMPLE_MODEL)
    assert f"model.pretrained: {EXAMPLE_MODEL} is not allowed on this server" in refused and "null" not in refused
    assert ada.queue() == []
    accepted = run_example("lab/model")
    assert accepted.endswith('"queued"\n') and '"name":"ada"' in accepted, accepted
    assert len(ada.queue()) == 1


def test_the_page_shows_the_example_and_bodies_and_sends_a_request_with_a_key_that_it_does_not_store(
    tmp_path, routes, page
):
    entry = routes.user("ada").submit(small_job(tmp_path)).cancel()
    page.goto(f"{routes.url}/docs?url=/absent.json")  # Its address cannot choose another description.
    for text in ("Authorization: Bearer KEY", "The key is missing, wrong or revoked."):
        expect(page.locator(".info")).to_contain_text(text)
    assert page.locator(".info .renderedMarkdown pre").inner_text().strip() == first_example(routes).strip()
    expect(operation(page, "post", "/api/runs").locator(".body-param__example")).to_contain_text('"org/model"')
    example = operation(page, "get", "/api/runs").locator('.response[data-code="200"] .example').inner_text()
    assert json.loads(example)[0].keys() == entry.keys()
    page.get_by_role("button", name="Problem", exact=True).click()
    expect(page.locator(".models")).to_contain_text("The body of every error.")

    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".auth-container input").fill(routes.keys["ada"])
    page.locator(".auth-container .authorize").click()
    page.locator(".auth-container .btn-done").click()
    account = operation(page, "get", "/api/me")
    account.get_by_role("button", name="Try it out").click()
    account.get_by_role("button", name="Execute").click()
    expect(account.locator(".live-responses-table")).to_contain_text('"name": "ada"')
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_the_dashboard_links_to_the_page_and_the_page_links_back(tmp_path, page, serve):
    page.goto(serve(local_app(str(tmp_path))))
    page.get_by_role("link", name="API").click()
    expect(page.locator('[data-path="/api/dashboard/runs"]')).to_be_visible()
    page.get_by_role("link", name="Runs").first.click()
    expect(page.locator("main")).to_contain_text("No runs yet")
