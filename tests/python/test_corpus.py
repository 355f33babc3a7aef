"""On each case of a conformance corpus, Python writes the command's bytes or refuses as it does."""

import json
import os
from pathlib import Path

import pytest

import lorafuse
from models import command, contents, files, read

CORPUS = os.environ.get("LORAFUSE_CORPUS")
CASES = sorted(Path(CORPUS).resolve().glob("cases/*/case.json")) if CORPUS else []


@pytest.mark.filterwarnings("ignore::lorafuse.FusionWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
def test_python_agrees_with_the_command(path: Path) -> None:
    case = json.loads(path.read_text())
    model = path.parents[2] / "bases" / case["base"]
    adapters = [
        (path.parent / adapter["path"], 1 if adapter["scale"] is None else adapter["scale"])
        for adapter in case["adapters"]
    ]
    options = {}
    for flag, following in zip(case["args"], [*case["args"][1:], "--"], strict=False):
        if flag.startswith("--"):
            options[flag[2:].replace("-", "_")] = following.startswith("--") or following
    flags = [f"--adapter={adapter}:{scale}" for adapter, scale in adapters]
    done = command("fuse", "--model", model, *flags, "--output=theirs", "--json", *case["args"])

    if done.returncode != 0:
        with pytest.raises(lorafuse.Error) as raised:
            lorafuse.fuse(model, adapters, "ours", **options)
        expected = [(it["kind"], it["subject"]) for it in json.loads(done.stdout)["problems"]]
        assert [(it.kind, it.subject) for it in raised.value.problems] == expected
        return
    lorafuse.fuse(model, adapters, "ours", **options)
    loaded = contents(lorafuse.load(model, adapters, **options))
    if Path("theirs").is_dir():
        assert files("ours") == files("theirs") != {}
        # In a pipeline, the name of each tensor begins with that of its component.
        is_pipeline = Path("theirs/model_index.json").exists()
        folders = Path("theirs").iterdir() if is_pipeline else [Path("theirs")]
        written = {
            ".".join([*folder.parts[1:], name]): tensor
            for folder in folders
            for name, tensor in read(folder).items()
        }
        assert loaded == contents(written)
    else:
        written = Path("theirs").read_bytes()
        assert Path("ours").read_bytes() == written
        assert sum(len(data) for *_, data in loaded.values()) > len(written) / 2
        assert all(data in written for *_, data in loaded.values())
