"""The built site, with its sample report, in Chromium, from `file://`."""

import os
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from hipace_utils import sources
from hipace_utils.report.site import cell_sources

pytestmark = pytest.mark.site

CHROMIUM = os.environ.get("HIPACE_CHROMIUM", "chromium")
SITE = Path(os.environ.get("HIPACE_SITE", "_build/html")).absolute()
PAGES = sorted(
    page.relative_to(SITE).as_posix()
    for pattern in ("*.html", "context/*.html", "guide/*.html")
    for page in SITE.glob(pattern)
    if page.stem not in ("genindex", "search")
)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which(CHROMIUM))


@pytest.fixture
def visit(browser):
    """Opens a file at phone width. An outside request or a script error fails the test."""
    page = browser.new_page(viewport={"width": 390, "height": 800})
    faults = []
    page.route(lambda url: url.startswith("http"), lambda route: route.abort())
    page.on("requestfailed", lambda request: faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error.stack or str(error)))

    def open_page(path):
        page.goto(path.as_uri())
        page.wait_for_function("!document.querySelector('.hipace-chart:not([data-live])')")
        return page

    yield open_page
    page.close()
    assert not faults


def test_the_site_has_been_built():
    assert {"index.html", "rq2.html", "guide/audit.html", "sample-report.html"} <= set(PAGES)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_has_live_charts_typeset_maths_and_whole_links(visit, name):
    page = visit(SITE / name)
    assert page.locator(".hipace-chart svg.marks").count() == page.locator(".hipace-chart").count()
    page.wait_for_function("!document.querySelector('.math:not(:has(mjx-container))')")
    assert page.locator("[data-mml-node=merror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for link in set(page.eval_on_selector_all("a[href]", "links => links.map(a => a.href)")):
        parts = urlsplit(link)
        if parts.scheme == "file":
            target = Path(unquote(parts.path))
            assert target.exists(), link
            assert not parts.fragment or f'id="{unquote(parts.fragment)}"' in target.read_text(), (
                link
            )


@pytest.mark.parametrize("chapter", sources.CHAPTERS)
def test_a_chapters_download_is_the_notebook_that_the_build_runs(chapter):
    assert f'href="_sources/{chapter}.ipynb"' in (SITE / f"{chapter}.html").read_text()
    download = SITE / "_sources" / f"{chapter}.ipynb"
    assert cell_sources(download) == cell_sources(sources.notebook_path(chapter))
    assert "injected-parameters" not in download.read_text()


def test_a_slider_changes_the_front_pages_figure(visit):
    page = visit(SITE / "index.html")
    before = page.inner_html("#boundary svg.marks")
    page.locator("#boundary input[type=range]").first.press("End")
    page.wait_for_function(
        "before => document.querySelector('#boundary svg.marks').innerHTML !== before", arg=before
    )


@pytest.mark.parametrize("chapter", sources.CHAPTERS)
def test_a_chapters_answer_has_taken_the_place_kept_for_it(chapter):
    assert "The answer appears here" not in (SITE / f"{chapter}.html").read_text()


def test_the_sample_report_stands_alone(visit, tmp_path):
    page = visit(Path(shutil.copy(SITE / "sample-report.html", tmp_path)))
    assert "absor" in page.inner_text("body")
    assert page.locator(".sortable tbody tr").count() > 1
