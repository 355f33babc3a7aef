"""Tests of the installed Python package. `.ci/wheel` builds it, installs it and runs these.

LORAFUSE_BINARY  the command to compare with (default: the one that the package installs)
LORAFUSE_CORPUS  a conformance corpus, whose cases are compared too
"""

import os
import signal
from pathlib import Path

import pytest

import models

# A shell ignores Ctrl-C for a job in the background, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def desk(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Runs each test in a folder with `base`, `style` and `code`, and with no hub in reach."""
    for name in os.environ:
        if name.startswith(("HF_", "HUGGING")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "desk").mkdir()
    monkeypatch.chdir(tmp_path / "desk")
    models.write_model(Path("base"))
    models.write_peft(Path("style"), "style", base_model_name_or_path="base")
    models.write_peft(Path("code"), "code")
