"""Finding things on the dashboard's pages."""


def chart(page, metric):
    return page.locator(f'[data-metric="{metric}"]')


def tab(page, name):
    page.get_by_role("tab", name=name).click()
    return page.get_by_role("tabpanel")


def tip_at(page, metric, share):
    plot = chart(page, metric).locator(".u-over")
    plot.hover(position={"x": share * plot.bounding_box()["width"], "y": 50})
    return chart(page, metric).locator(".tip")


def refreshed(page, times=2):
    """Wait until the page has been told the news, and has drawn it."""
    for _ in range(times):
        with page.expect_response(lambda response: "/status?" in response.url or "/runs?" in response.url):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def sign_in(page, server, name, address=""):
    page.goto(f"{server.url}/{address}")
    page.get_by_label("Key").fill(server.keys[name])
    page.keyboard.press("Enter")
    page.locator("#account b").wait_for()
