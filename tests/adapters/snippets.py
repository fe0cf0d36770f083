"""The Python blocks of the how-to pages, to be run as printed."""

import re

from tests.support.programs import ROOT


def snippet(page, number):
    text = (ROOT / "docs" / "how-to" / f"{page}.md").read_text()
    return re.findall(r"```python\n(.*?)```", text, re.S)[number]


def run_snippet(page, number, **names):
    exec(snippet(page, number), names)
    return names
