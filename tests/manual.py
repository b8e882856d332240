"""Reading the manual's pages."""

import json
import re
from pathlib import Path

from torchrl_wpo.cli.composition import compose_run
from torchrl_wpo.config.schema import value_at

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks(name):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text_of(name), re.DOTALL | re.MULTILINE)


def defaults(overrides):
    values, _, _ = compose_run(overrides.split(), {}, None)
    return values


def shown(values, key):
    """A key's value as the reference prints it."""
    value = value_at(values, key.split("."))
    value = round(value, 4) if isinstance(value, float) else value
    return json.dumps(value).replace('"', "")
