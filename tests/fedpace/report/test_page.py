"""The report in a real browser, and its files in other people's programs."""

import shutil
from xml.etree import ElementTree

import pytest

from tests.support.handmade import HandmadeStudy
from tests.support.helpers import command, table

MARKUP = "<script>document.title = 'ran'</script><b>$x^$"
FORMULA = "=HYPERLINK(1)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    study = HandmadeStudy(tmp_path_factory.mktemp("study"), target=0.5, title=MARKUP)
    trips = {MARKUP: [("dropped", 2), ("lost", 0)], "ann": [("complete", 10), ("partial", 5)]}
    users = {user: {"test_accuracy": 0.5} for user in trips}
    run = {"trips": trips, "users": users, "columns": {"fleet_seconds": [1, 2]}}
    for seed in range(3):
        study.add(FORMULA, seed, [0.2, 0.6 + seed / 100], **run)
        for mu in (0.1, 1):
            study.add(MARKUP, seed, [0.3, 0.6], entry={"sweep": {"algorithm.mu": mu}}, **run)
    study.add("W" * 120, 0, entry={"error": MARKUP})
    command("report", study.folder)
    return study.folder


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_stands_alone_fits_the_screen_and_keeps_names_as_text(
    folder, browser, tmp_path, width
):
    alone = shutil.copy(folder / "report.html", tmp_path)
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(f"file://{alone}")

    assert page.title() == page.inner_text("h1") == MARKUP
    assert page.locator("script, b").count() == 0
    assert "no significant difference" in page.inner_text("#verdict .headline")
    assert page.locator("#verdict").bounding_box()["y"] < 400
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    pictures = page.locator("img").all()
    assert len(pictures) == len(list(folder.glob("figures/*.svg"))) >= 6
    for picture in pictures:
        picture.scroll_into_view_if_needed()
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
        assert picture.get_attribute("alt")
    assert [url for url in requests if not url.startswith("data:")] == [f"file://{alone}"]
    assert not complaints


def test_figures_are_saved_for_papers(folder):
    drawings = list(folder.glob("figures/*.svg"))
    assert drawings
    for drawing in drawings:
        assert ElementTree.parse(drawing).getroot().tag.endswith("svg")
        assert drawing.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_no_spreadsheet_runs_a_name(folder):
    for path in [folder / "summary.csv", *folder.glob("tables/*.csv")]:
        assert FORMULA not in [
            cell for row in table(path.parent, path.stem) for cell in row.values()
        ]
    assert table(folder, "summary")[0]["arm"] == f"'{FORMULA}"


def test_a_folder_without_a_run_is_refused(tmp_path):
    assert "neither a run's folder nor a study's" in command("report", tmp_path, code=2).stderr
