"""Runs the examples of the manual."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import models


def sections(page: str) -> list[object]:
    parts = re.split(r"^## ", (models.ROOT / page).read_text(), flags=re.MULTILINE)
    found = [
        (part.split("\n")[0], re.findall(r"```(sh|python)\n(.*?)```", part, re.S)) for part in parts
    ]
    return [pytest.param(blocks, id=title) for title, blocks in found if blocks]


def run(language: str, code: str) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    line = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    subprocess.run(line, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("blocks", sections("docs/recipes.md"))
def test_a_recipe(blocks: list[tuple[str, str]]) -> None:
    models.write_peft(Path("my-adapter"), "mine")
    for language, code in blocks:
        if re.search(r"transformers|peft import", code) and not importlib.util.find_spec("peft"):
            pytest.skip("the rest of this recipe needs torch, transformers and peft")
        run(language, code)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_on_a_page(page: str) -> None:
    Path("examples").symlink_to(models.ROOT / "examples")
    blocks = re.findall(r"```python\n(.*?)```", (models.ROOT / page).read_text(), re.S)
    assert blocks
    run("python", "".join(blocks))
