"""Reading the manual's pages."""

import contextlib
import io
import json
import re
from pathlib import Path

from commands import call_once
from omegaconf import OmegaConf

from torchrl_wpo import train

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks(name):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text_of(name), re.DOTALL | re.MULTILINE)


def defaults(overrides):
    """The config that ``train --cfg job`` prints for these overrides."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        call_once(train, *overrides.split(), "--cfg", "job", "--resolve")
    return OmegaConf.to_container(OmegaConf.create(printed.getvalue()))


def shown(values, key):
    """A key's value as the reference prints it."""
    value = values
    for name in key.split("."):
        value = value[name]
    value = round(value, 4) if isinstance(value, float) else value
    return json.dumps(value).replace('"', "")
