import re
from pathlib import Path

import pytest

from support import python

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "number", "printed"),
    [
        ("api.md", 0, "Matches plain PyTorch"),
        ("speed.md", 0, "workers did 100%"),
        ("tasks.md", 0, "0.6633"),
        ("tasks.md", 1, "{'C': 10}"),
    ],
)
def test_an_example_runs(page, number, printed):
    assert printed in python(examples(page)[number]).communicate()[0]


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
