#!/usr/bin/env python3
"""Fail if a crate's top-level modules import each other in a circle, directly or through its root's re-exports."""

import argparse
import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path


def code_of(source: Path) -> str:
    return re.sub(r"//.*", "", source.read_text())


def first_names(tree: str) -> list[str]:
    """`a` and `c` for the import tree `{a::{x, y}, c}`."""
    inner = re.sub(r"\{[^{}]*\}", "", tree[1:-1]) if tree.startswith("{") else tree
    return re.findall(r"(?:^|,)\s*(\w+)", inner)


def imports(folder: Path) -> dict[str, set[str]]:
    root = code_of(folder / "lib.rs")
    home = {module: module for module in re.findall(r"\bmod (\w+);", root)}
    graph: dict[str, set[str]] = {module: set() for module in home}
    for module, tree in re.findall(r"\buse (\w+)::([^;]+);", root):
        if module in graph:
            home.update(dict.fromkeys(re.findall(r"\w+", tree), module))
    for module, used in graph.items():
        for source in [*folder.glob(f"{module}.rs"), *folder.glob(f"{module}/**/*.rs")]:
            for tree in re.findall(r"\bcrate::(\w+|\{[^;]+\})", code_of(source)):
                used.update(home[name] for name in first_names(tree) if name in home)
        used.discard(module)
    return graph


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds lib.rs")
    try:
        order = list(TopologicalSorter(imports(parser.parse_args().folder)).static_order())
    except CycleError as error:
        print("a circle of imports:", " <- ".join(error.args[1]))
        return 1
    print("modules, from the bottom:", ", ".join(order))
    return 0


if __name__ == "__main__":
    sys.exit(main())
