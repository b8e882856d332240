"""The manual's code and commands run, and its reference is complete."""

import importlib
import os
import re
import shlex
import sys

import pytest
from commands import call
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from manual import PAGES, ROOT, blocks, defaults, shown, text_of

import torchrl_wpo

# These take long to start, and other tests run them. Here their configs are only composed.
SLOW = ("collector=ray", "collector=sync", "env.pixels", "hydra/launcher", "hydra/sweeper")
EXTRAS = {
    "dm_control": "dm_control",
    "HalfCheetah": "mujoco",
    "Humanoid": "mujoco",
    "my_envs": "vmas",
}


@pytest.fixture
def small(monkeypatch, tmp_path):
    """Every run is short, and works in a folder from which its modules can be imported."""
    compose, fit = ConfigLoaderImpl.load_configuration, torchrl_wpo.fit

    def shrunk(*arguments, **keywords):
        cfg = compose(*arguments, **keywords)
        if "algo" in cfg:
            cfg.total_frames, cfg.eval.episodes, cfg.eval.max_steps = 1, 1, 5
            cfg.algo.frames_per_batch = 100
            if "warmup_frames" in cfg.algo:
                cfg.algo.warmup_frames, cfg.algo.updates_per_step, cfg.algo.batch_size = 0, 0.04, 16
        return cfg

    def short_fit(*arguments, **keywords):
        if "total_frames" in keywords:
            keywords["total_frames"] = 1
        return fit(*arguments, **keywords)

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", shrunk)
    monkeypatch.setattr(torchrl_wpo, "fit", short_fit)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def run_line(line):
    words = shlex.split(line, comments=True)
    for word in words:
        if word.endswith(".py"):
            assert (ROOT / word).exists(), line
    modules = [word for word in words if word.startswith("torchrl_wpo.")]
    if not modules or any(x in line and not importlib.util.find_spec(m) for x, m in EXTRAS.items()):
        return
    arguments = words[words.index(modules[0]) + 1 :]
    if any(word in line for word in SLOW) or words[0] == "srun":
        plain = [x for x in arguments if re.fullmatch(r"(?!hydra)[\w.]+=[^,(]+", x)]
        assert defaults(" ".join(plain))
    else:
        call(importlib.import_module(modules[0]), *arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_a_pages_code_and_commands_run_in_order(page, small, tmp_path):
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if saved := re.search(r"^# Save as (\S+)$", code, re.MULTILINE):
            path = tmp_path / saved[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code, encoding="utf-8")
            importlib.invalidate_caches()
        elif language == "python":
            code = re.sub(
                r"(Collector\(.*)frames_per_batch=\w+, total_frames=\w+",
                r"\1frames_per_batch=10, total_frames=10",
                code,
            )
            exec(compile(code, page, "exec"), names)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line)
    for path in tmp_path.glob("*.py"):
        assert path.stem in sys.modules or path.stem in EXTRAS, f"{page} never uses {path.name}"


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`(?:python )?((?:examples|benchmarks|tests|conf)/[\w/.]+)", text_of(page))
    linked = re.findall(r"\]\((?!http)([^)#]+)", text_of(page))
    paths = [ROOT / name for name in named] + [PAGES[page].parent / name for name in linked]
    assert [path for path in paths if not path.exists()] == []


def keys_of(values, prefix=""):
    for name, value in values.items():
        key = prefix + name
        if isinstance(value, dict) and key not in (
            "env.kwargs",
            "eval.env.kwargs",
            "collector.ray_init",
        ):
            yield from keys_of(value, f"{key}.")
        else:
            yield key


def test_the_config_page_has_every_key_with_its_default(monkeypatch):
    monkeypatch.delitem(os.environ, "WANDB_PROJECT", raising=False)
    expected = set()
    for group in ("algo", "policy", "network", "collector", "logger"):
        for path in ROOT.glob(f"conf/{group}/[a-z]*.yaml"):
            expected.update(keys_of(defaults(f"{group}={path.stem}")))
    _, *sections = re.split(r"<!-- defaults: (.*?) -->", text_of("config.md"))
    listed = set()
    for overrides, table in zip(sections[::2], sections[1::2], strict=True):
        values, rows = defaults(overrides), dict(re.findall(r"\| `(\S+)` \| `(.*?)` \|", table))
        assert rows == {key: shown(values, key) for key in rows}
        listed |= set(rows)
    assert listed == expected


def test_the_python_reference_has_every_public_name():
    listed = {name.rpartition(".")[2] for name in re.findall(r"::: (\S+)", text_of("api.md"))}
    for package in ("learners", "objectives", "modules", "trainers", "envs", "geometry"):
        assert listed >= set(importlib.import_module(f"torchrl_wpo.{package}").__all__)
    assert listed >= set(torchrl_wpo.__all__)


def test_the_citation_has_the_present_version():
    assert f"\nversion: {torchrl_wpo.__version__}\n" in (ROOT / "CITATION.cff").read_text()
