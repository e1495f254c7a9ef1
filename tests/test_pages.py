"""An audit's report and a comparison in Chromium, from `file://`, on a phone and in print."""

import shutil

import pytest

from hipace_utils import audit, compare

pytestmark = pytest.mark.site


@pytest.fixture(scope="module")
def folder(quick_saes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for layer in (3, 6):
        audit(quick_saes[layer], folder / f"layer-{layer}", preset="quick", draws=20)
    compare([folder / "layer-3", folder / "layer-6"], folder)
    return folder


@pytest.fixture(scope="module")
def page():
    """A script error, or a request for anything but the page, fails the tests."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, faults = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.route(lambda url: url.startswith("http"), lambda route: route.abort())
        page.on("requestfailed", lambda request: faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(str(error)))
        yield page
    assert not faults


@pytest.mark.parametrize("name", ["layer-6/report.html", "comparison.html"])
@pytest.mark.parametrize(("media", "width"), [("screen", 390), ("print", 680)])
def test_a_page_fits_with_its_verdict_on_the_first_screen(page, folder, name, media, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media, color_scheme="dark")
    page.goto((folder / name).as_uri())
    verdict = page.locator(".verdict b").bounding_box()
    assert verdict["y"] + verdict["height"] < 800
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".plot circle").count() >= 4
    ink = page.evaluate("getComputedStyle(document.body).color")
    assert (ink == "rgb(0, 0, 0)") == (media == "print")


def test_a_comparison_leads_to_a_report_that_sorts_and_shows_absorbers(page, folder):
    page.emulate_media(media="screen")
    page.goto((folder / "comparison.html").as_uri())
    page.get_by_role("link", name="layer-6").click()
    page.get_by_role("button", name="size").click()
    sizes = [int(text) for text in page.locator(".sortable td:nth-child(6)").all_inner_texts()]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] > sizes[-1]
    assert page.locator("#family-1 td.main").first.is_visible()
    assert page.locator("#family-1 .latents mark").first.is_visible()
