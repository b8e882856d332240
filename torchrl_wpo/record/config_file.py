"""A run's ``config.yaml``: plain values, with numbers and text told apart as Hydra tells them."""

import re
from pathlib import Path
from typing import Any

import yaml

from torchrl_wpo._errors import RunError
from torchrl_wpo._files import write_whole


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML takes 1e-4 for text. So it would misread that number, and write that text with no quotes.
_EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))


def read(path: Path) -> Any:
    """Nothing in the file is interpolated or instantiated."""
    try:
        content = path.read_bytes()
        values = yaml.safe_load(content)
        # A config that lacks this key is from before such text was quoted.
        quotes_text = isinstance(values, dict) and "metric" in (values.get("eval") or ())
        return yaml.load(content, _Loader) if quotes_text else values
    except (OSError, yaml.YAMLError) as error:
        raise RunError(f"The config of {path.parent} cannot be read: {error}") from error


def write(path: Path, values: dict[str, Any]) -> None:
    write_whole(path, yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True))
