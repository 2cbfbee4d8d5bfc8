"""The pages of the site that are not in docs/: MkDocs calls ``on_files``, and mkdocstrings ``InheritArguments``.

The first page is the README. The reference has an entry for every name in a module's ``__all__``.
"""

import functools
import importlib.util
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

import sb3_ext
from sb3_ext.common.arguments import constructor_parameters

ROOT = Path(__file__).parents[1]
PARAMETER = re.compile(r"^:param (\w+):(.*(?:\n +.*)*)", re.M)
# Arguments that mean the same wherever they appear.
COMMON = {
    "render_mode": 'None, or "rgb_array".',
    "env": "The environment.",
    "observation_space": "The space of the observations.",
    "action_space": "The space of the actions.",
    "obs": "A batch of observations.",
    "action": "The actions taken in them.",
    "next_obs": "The observations that followed.",
    "verbose": "0 prints nothing, and 1 prints progress.",
}


def public_names() -> dict[str, dict[str, Any]]:
    """For each folder of the package: its public classes and functions, by the paths under which they are imported."""
    found: dict[str, dict[str, Any]] = {}
    for info in pkgutil.walk_packages(sb3_ext.__path__, "sb3_ext."):
        if "._" not in info.name and "__all__" in Path(importlib.util.find_spec(info.name).origin).read_text("utf-8"):
            module = importlib.import_module(info.name)
            for name in filter(lambda name: callable(getattr(module, name)), getattr(module, "__all__", ())):
                found.setdefault(info.name.split(".")[1], {})[f"{info.name}.{name}"] = getattr(module, name)
    return found


def arguments(thing: Any) -> list[str]:
    if inspect.isclass(thing):
        return [] if issubclass(thing, Exception) else list(constructor_parameters(thing))
    return [name for name in inspect.signature(thing).parameters if name not in ("self", "cls")]


def _sources(thing: Any) -> Iterator[Any]:
    """Where an argument may be described: in the class, its bases, or the stock class that it takes its arguments from."""
    yield from getattr(thing, "__mro__", [thing])
    if inspect.isclass(thing) and issubclass(thing, OffPolicyAlgorithm):
        yield from [sb3_ext.MBSAC] * (thing is sb3_ext.MPC)
        yield from (SAC, DQN, *[sb3_ext.GAIL] * (thing is sb3_ext.DAC))
    elif inspect.isclass(thing) and issubclass(thing, BaseAlgorithm | BasePolicy):
        yield PPO if issubclass(thing, BaseAlgorithm) else ActorCriticPolicy


def descriptions(thing: Any) -> dict[str, str]:
    """Of each argument that has one."""
    known = dict(COMMON)
    for source in reversed(list(_sources(thing))):
        for name, text in PARAMETER.findall(inspect.cleandoc(source.__doc__ or "")):
            known[name] = " ".join(text.split())
    return {name: known[name] for name in arguments(thing) if known.get(name)}


@functools.cache
def _by_definition() -> dict[str, Any]:
    return {f"{thing.__module__}.{thing.__name__}": thing for names in public_names().values() for thing in names.values()}


class InheritArguments(griffe.Extension):
    """A docstring describes only the arguments that its class adds. The reference lists them all, in their order."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.path in _by_definition() and obj.docstring is not None:
            described = descriptions(_by_definition()[obj.path])
            lines = [f":param {name}: {text}" for name, text in described.items() if not name.startswith("_")]
            obj.docstring.value = "\n".join([PARAMETER.sub("", obj.docstring.value).rstrip(), "", *lines])


def on_files(files: Files, config: Any) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    pages = {"index.md": readme, "changelog.md": changelog}
    for folder, names in public_names().items():
        summary = importlib.import_module(f"sb3_ext.{folder}").__doc__
        pages[f"reference/{folder}.md"] = "\n\n".join([f"# sb3_ext.{folder}", summary, *(f"::: {path}" for path in names)])
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    config["nav"] = [*config["nav"], {"Reference": [path for path in pages if path.startswith("reference/")]}]
    return files
