"""A real download, into a cache that the Python tools then use as their own."""

import filecmp
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from huggingface_hub import scan_cache_dir, snapshot_download

from language_model import Trained

# Beside its safetensors, this repository has the model in several other formats.
REPOSITORY = "openai-community/gpt2"


def test_a_hub_id_gives_the_bytes_of_its_folder_and_shares_the_cache(
    binary: Path, gpt2: Trained, tmp_path: Path
) -> None:
    cache = tmp_path / "cache"

    def run(*arguments: str | Path, **variables: str) -> Any:
        environment = os.environ | {"HF_HUB_CACHE": str(cache)} | variables
        command = [binary, *arguments, "--adapter", gpt2.adapter, "--json"]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=900)
        assert done.returncode == 0, done.stdout
        return json.loads(done.stdout)

    def cached_files() -> set[str]:
        scan = scan_cache_dir(cache)
        assert not scan.warnings
        (repository,) = scan.repos
        return {file.file_name for revision in repository.revisions for file in revision.files}

    local = run("check", "--model", gpt2.base)
    assert run("check", "--model", REPOSITORY) == local | {"model": REPOSITORY}
    assert cached_files() == {"config.json"}

    run("fuse", "--model", REPOSITORY, "--output", tmp_path / "online")
    assert {"model.safetensors", "tokenizer.json"} <= cached_files()
    others = (".bin", ".h5", ".msgpack", ".onnx", ".ot", ".tflite")
    assert not [name for name in cached_files() if name.endswith(others)]
    wanted = ["config.json", "model.safetensors"]
    found = snapshot_download(
        REPOSITORY, cache_dir=cache, allow_patterns=wanted, local_files_only=True
    )
    assert Path(found).name == gpt2.base.name

    # The other way round: the cache that Python filled, with no network.
    pythons = {"HF_HUB_CACHE": str(gpt2.base.parents[2]), "HF_HUB_OFFLINE": "1"}
    run("fuse", "--model", REPOSITORY, "--output", tmp_path / "offline", **pythons)
    weights = [tmp_path / name / "model.safetensors" for name in ("online", "offline")]
    assert filecmp.cmp(*weights, shallow=False)
