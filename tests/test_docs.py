"""The manual's code runs as written, and its links lead somewhere."""

import re

import pytest
from support import TESTS, long

ROOT = TESTS.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {name: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL) for name, path in PAGES.items()}


@pytest.mark.parametrize("page", ["README.md", *long(*(name for name in [*CODE][1:] if CODE[name]))])
def test_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{i % 9},{i % 7},{i % 5 + 1},{i}" for i in range(100))
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *rows]))
    names = {}
    exec("\n".join(CODE[page]), names)
    if page == "README.md":
        assert names["model"].history.history["leak_auc/norm"][0] < 0.6


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
