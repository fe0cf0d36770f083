"""The code blocks of the how-to pages, to be run as printed."""

import re

from tests.support.programs import ROOT


def blocks(page, language="python"):
    text = (ROOT / "docs" / "how-to" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def run_snippet(page, number, **names):
    exec(blocks(f"{page}.md")[number], names)
    return names
