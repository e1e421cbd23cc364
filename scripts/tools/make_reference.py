"""Writes docs/reference.md from the docstrings, with Sphinx. A name is public if it is in a module's __all__."""

import argparse
import difflib
import inspect
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from sphinx.cmd.build import build_main

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "reference.md"
PACKAGES = {"sb3_tdac": ROOT, "tdac_envs": ROOT / "envs"}
CONFIGURATION = """
extensions = ["sphinx.ext.autodoc", "sphinx_markdown_builder"]
add_module_names = smartquotes = False
autodoc_typehints = "none"
autodoc_preserve_defaults = True

def setup(app):  # The Markdown writer lacks the node that marks the * of a signature.
    from docutils.nodes import abbreviation
    app.add_node(abbreviation, override=True, markdown=(lambda *_: None,) * 2)
"""
SIGNATURE = re.compile(r"^(#+ (?:\*\w+\* )*)(\w+)(\(.*\))$", re.MULTILINE)
HEAD = """
Reference
=========

Every public name, with its arguments. Methods that come unchanged from SB3, torch or Gymnasium are left out.
``python -m scripts.tools.make_reference`` writes this page from the docstrings.
"""


def public_modules() -> list[Any]:
    """Found by their text, since importing the zoo's launcher would patch Gymnasium."""
    names = [
        ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        for package, folder in PACKAGES.items()
        for path in (folder / package).rglob("*.py")
        if re.search("^__all__", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    return [import_module(name) for name in sorted(names)]


def public_things() -> dict[Any, tuple[str, str]]:
    """Each class or function once, with the first module that offers it and its name there."""
    found: dict[Any, tuple[str, str]] = {}
    for module in public_modules():
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                found.setdefault(thing, (module.__name__, name))
    return found


def members(kind: type, public: Any) -> list[str]:
    """The documented ones that it defines, or takes from a base of ours that has no entry of its own."""
    covered = {base for parent in kind.__mro__[1:] if parent in public for base in parent.__mro__}
    bases = [base for base in kind.__mro__ if base.__module__.split(".")[0] in PACKAGES and base not in covered]
    names = [
        name
        for base in bases
        for name, value in vars(base).items()
        if name[0] != "_" and (inspect.isfunction(value) or isinstance(value, property | classmethod | staticmethod))
    ]
    docs = {name: getattr(kind, name).__doc__ for name in names}
    return [name for name, doc in docs.items() if doc and ":meta private:" not in doc]


def entry(thing: Any, module: str, name: str, public: Any) -> Iterator[str]:
    if not thing.__doc__:
        sys.exit(f"{module}.{name} is public, but has no docstring. Give it one.")
    if not inspect.isclass(thing):
        yield f".. autofunction:: {module}.{name}"
        return
    yield f".. autoclass:: {module}.{name}\n   :no-index:"
    for member in members(thing, public):
        directive = "autoproperty" if isinstance(getattr(thing, member), property) else "automethod"
        yield f"   .. {directive}:: {member}"


def source() -> Iterator[str]:
    public, titles = public_things(), []
    yield HEAD
    for thing, (module, name) in public.items():
        if module not in titles:
            titles.append(module)
            yield f"``{module}``\n{'-' * 80}\n\n.. automodule:: {module}"
        yield from entry(thing, module, name, public)
    yield f"Environments by id\n{'-' * 80}\n\n``gym.make`` passes its keyword arguments to these classes."
    for name, spec in gym.registry.items():
        if spec.namespace == "tdac":
            kind = load_env_creator(spec.entry_point)
            head, *rest = entry(kind, kind.__module__, kind.__name__, public)
            yield from (head, f"   Its id is ``{name}``.", *rest)


def short_heading(match: re.Match) -> str:
    """The writer puts a whole signature in the heading."""
    heading, name, arguments = match.groups()
    call = textwrap.fill(name + arguments.replace("\\", ""), 110, subsequent_indent="    ")
    return f"{heading}{name}\n\n```text\n{call}\n```"


def build() -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conf.py").write_text(CONFIGURATION)
        Path(folder, "index.rst").write_text("\n\n".join(source()), encoding="utf-8")
        if build_main(["--builder", "markdown", "--quiet", "--fail-on-warning", folder, f"{folder}/out"]):
            sys.exit("Sphinx could not read the docstrings above.")
        text = Path(folder, "out", "index.md").read_text(encoding="utf-8")
    return SIGNATURE.sub(short_heading, text).replace("```default", "```text").replace("** -- ", "**: ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    if not parser.parse_args().check:
        PAGE.write_text(build(), encoding="utf-8")
    elif changes := list(difflib.unified_diff(PAGE.read_text(encoding="utf-8").splitlines(), build().splitlines())):
        sys.exit("\n".join([*changes, "docs/reference.md is out of date. Run python -m scripts.tools.make_reference."]))
