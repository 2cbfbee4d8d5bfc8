"""Runs each page's Python examples and commands, in order, with every ``learn`` cut short."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext import MBSAC, MPC, __version__, viewing
from sb3_ext._registry import ALGORITHMS
from sb3_ext.gail import cloning, gail
from sb3_ext.gail.cloning import pretrain
from sb3_ext.hmbsac import defaults
from sb3_ext.world.fitting import Fit
from scripts import site_pages
from tests.algorithms import CONTRACTS
from tests.support import ROOT, sb3_ext, zoo

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>(?s:.*?))^```|^    (?P<command>(?:python -m rl_zoo3\.|sb3-ext )(?:.*\\\n)*.*)", re.M
)
RUN_FOLDER = re.compile(r"logs/(\w+)/([\w-]+)_1")


def examples(page):
    return list(EXAMPLE.finditer(page.read_text(encoding="utf-8")))


@pytest.fixture(autouse=True)
def tiny_sizes(monkeypatch):
    setup = BaseAlgorithm._setup_learn
    monkeypatch.setattr(BaseAlgorithm, "_setup_learn", lambda self, steps, *rest: setup(self, min(steps, 130), *rest))
    monkeypatch.setattr(gail, "pretrain", lambda *arguments: pretrain(*arguments[:-1], 2))
    monkeypatch.setattr(viewing, "MAX_EPISODE_STEPS", 30)
    monkeypatch.setattr(cloning, "START_STEPS", 2)
    offline, estimate = MBSAC.learn_offline, MBSAC.estimate_return
    monkeypatch.setattr(defaults, "updates_per_step", lambda *_: 0.2)
    monkeypatch.setattr(defaults, "CRITICS_HEAD_START", 2)
    run = Fit.run
    monkeypatch.setattr(Fit, "run", lambda self, n_steps: run(self, min(n_steps, 5)))

    def shortly_offline(self, data=None, gradient_steps=0, **options):
        self.model_gradient_steps, self.gradient_steps, self.train_freq = 2, 1, 20
        return offline(self, data, 5, **options)

    monkeypatch.setattr(MBSAC, "learn_offline", shortly_offline)
    for cls in (MBSAC, MPC):
        monkeypatch.setattr(cls, "estimate_return", lambda *arguments, n_steps: estimate(*arguments, 5))


def run_command(line, monkeypatch):
    words = shlex.split(line.replace("\\\n", ""), comments=True)
    for algo, name in RUN_FOLDER.findall(line):
        if not Path("logs", algo, f"{name}_1").exists():
            # A run that the page takes for granted. Most have a best model, too.
            env = name.replace("SB3Ext-", "SB3Ext/")
            sb3_ext("train", "--algo", algo, "--env", env, "--eval-freq", 100 if algo == "sac" else -1, "--eval-episodes", 1)
    if "--minari" in words and sys.version_info < (3, 11):
        return
    if {"train", "rl_zoo3.train"} & set(words[:3]):
        words = [*words, "--eval-episodes", "1"]
    if words[0] == "python":
        zoo(monkeypatch, words[2].removeprefix("rl_zoo3."), *words[3:])
    elif words[1] == "sweep":
        sb3_ext(*words[1:], "--dry-run")
    elif words[1] == "report":
        sb3_ext(*(re.sub(r"^logs/(\w+)$", r"sweeps/results/\1.json", word) for word in words[1:]))
    else:
        sb3_ext(*words[1:])


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_examples_run(page, monkeypatch):
    shutil.copytree(ROOT / "sweeps", "sweeps")
    namespace = {}
    for example in examples(page):
        print(example[0])
        if example["code"]:
            exec(example["code"], namespace)
        elif "seed_0" not in example["command"]:  # That one reads a whole sweep's logs.
            run_command(example["command"], monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    assert page.parent == ROOT or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_algorithm():
    assert set(re.findall(r"^\| `(\w+)` \|", PAGES[0].read_text(encoding="utf-8"), re.M)) == set(ALGORITHMS)


@pytest.mark.parametrize("page", sorted({contract.doc_page for contract in CONTRACTS.values()}))
def test_every_algorithms_page_has_the_same_sections(page):
    sections = re.findall(r"^## (.*)", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M)
    assert sections == ["When to use it", "Example", "How it works", "Results", "Weaknesses"]


def test_the_reference_describes_every_public_name_and_argument():
    things = {path: thing for names in site_pages.public_names().values() for path, thing in names.items()}
    assert {row.cls for row in ALGORITHMS.values()} <= set(things.values())
    assert [path for path, thing in things.items() if not thing.__doc__] == []
    named = [(path, name) for path, thing in things.items() for name in site_pages.arguments(thing) if name[0] != "_"]
    assert [(path, name) for path, name in named if name not in site_pages.descriptions(things[path])] == []


def test_the_changelog_begins_with_the_packages_version():
    assert re.findall(r"^## (.*)", PAGES[1].read_text(encoding="utf-8"), re.M)[0] == __version__
