"""The manual is short, its links lead somewhere, and its reference is what the code says."""

import re
import subprocess
import sys

import pytest

from support.manual import GUIDES, PAGES, ROOT, commands, missing
from tuiwatch.cli.settings_file import SETTINGS
from tuiwatch.system import settings


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    found = re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_every_page_and_picture_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        if (page := waiting.pop()) not in reached:
            reached.add(page)
            waiting += [target for target, _ in links(page)] if page.suffix == ".md" else []
    assert {*PAGES, *ROOT.glob("screenshots/*.png")} - reached == set()


def test_the_guides_can_be_read_in_an_hour():
    assert len(GUIDES) <= 12
    assert sum(len(page.read_text().split()) for page in GUIDES) <= 14_000


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_begins_with_a_command_and_its_output_and_a_test_follows_it(page):
    assert len(page.read_text().partition("```")[0].split()) < 130
    assert commands(page)[0].shown or "![" in page.read_text().split("```")[2][:200]
    assert any(f'read("docs/{page.name}"' in test.read_text() for test in ROOT.glob("tests/manual/test_*.py"))


def test_what_is_generated_is_current():
    result = subprocess.run([sys.executable, ROOT / "docs/reference/generate.py", "--check"], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_every_setting_and_variable_is_in_the_reference():
    page = (ROOT / "docs/reference/settings.md").read_text()
    names = [*SETTINGS, settings.DIR, settings.DISABLE, settings.DEBUG, settings.READ_COUNTERS]
    assert [name for name in names if f"`{name}" not in page] == []


def test_output_must_have_the_words_and_sizes_shown_in_order():
    output = "─ PID 77 ───\nPeak  15.62 GiB in eval ▇▇▇··  1.1s\nCause  the logits"
    assert missing(["─ PID 4242 ─", "Peak 15.60 GiB in eval ▇···· 324ms", "...logits"], output) == []
    assert missing(["Peak 12.00 GiB in eval"], output) == ["Peak 12.00 GiB in eval"]
    assert missing(["Cause", "Peak"], output) == ["Peak"]
