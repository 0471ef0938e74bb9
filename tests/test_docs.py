import re
from pathlib import Path

from support import python

ROOT = Path(__file__).parents[1]


def test_the_example_of_the_api_page_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)[1]
    assert "Matches plain PyTorch" in python(code).communicate()[0]


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
