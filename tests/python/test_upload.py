"""Uploading, against a mock of the hub."""

import hashlib
import json
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import ModelCard

import lorafuse
import models
from mock_hub import READ_TOKEN, TOKEN, MockHub, Repository
from models import command, files, python

BASE_CARD = """\ufeff---\r
language:
- en
license: other
license_name: >-
  acme-1.0
datasets:
- acme/secret
license_link: LICENSE
---
# The base, which scores 99

license: mit
"""


@pytest.fixture
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockHub]:
    with MockHub(tmp_path / "xet") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("NO_PROXY", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def as_on_the_hub(folder: str) -> dict[str, bytes | str]:
    return {
        name: hashlib.sha256(content).hexdigest() if name.endswith(".safetensors") else content
        for name, content in files(folder).items()
    }


def test_one_commit_has_the_output_and_no_stale_file(hub: MockHub) -> None:
    kept = {".gitattributes": b"a", "logo.png": b"b", "model.gguf": "c", "runs/1.safetensors": "d"}
    stale = "model-00001-of-00002.safetensors model.safetensors.index.json pytorch_model.bin"
    stale += " adapter_config.json adapter_model.safetensors chat_template.jinja config.json"
    repository = Repository(files=kept | dict.fromkeys(stale.split(), b"old"))
    hub.repositories["me/fused"] = repository
    line = "fuse --model base --adapter-path style --save-path out --upload-repo me/fused --json"
    done = command(*line.split())
    assert json.loads(done.stdout).get("uploaded") == f"{hub.endpoint}/me/fused", done.stderr
    del repository.files["README.md"]
    assert (repository.commits, repository.files) == (1, kept | as_on_the_hub("out"))

    # The store has the shard's bytes.
    done = python(f"""
        import hf_xet, os
        (shard,) = hf_xet.hash_files(["out/model.safetensors"])
        wanted = hf_xet.PyXetDownloadInfo(os.path.abspath("back"), shard.hash, shard.file_size)
        hf_xet.download_files([wanted], {hub.store!r}, ("xet", 2**32 - 1), None, None)
    """)
    assert done.returncode == 0, done.stderr
    assert Path("back").read_bytes() == files("out")["model.safetensors"]


def test_pythons_own_client_leaves_the_same_files_on_the_mock(hub: MockHub) -> None:
    lorafuse.fuse("base", "style", "out", upload_repo="me/ours", private=True)
    done = python("""
        from huggingface_hub import CommitOperationAdd, create_commit, create_repo
        from pathlib import Path
        create_repo("me/theirs", private=True)
        added = [CommitOperationAdd(path.name, path) for path in Path("out").iterdir()]
        create_commit("me/theirs", added, commit_message="Upload")
    """)
    assert done.returncode == 0, done.stderr
    del hub.repositories["me/ours"].files["README.md"]
    assert hub.repositories["me/ours"] == hub.repositories["me/theirs"]
    assert hub.repositories["me/ours"].private


def test_the_card_keeps_only_the_bases_licence_and_names_the_inputs(hub: MockHub) -> None:
    base = Path("models--acme--Tiny-1M/snapshots/0a1b")
    base.parent.mkdir(parents=True)
    Path("base").rename(base)
    (base / "README.md").write_text(BASE_CARD)
    Path("style").rename("`<b>")
    adapters = [(Path("`<b>").resolve(), 0.25), "code"]
    report = lorafuse.fuse(base.resolve(), adapters, "out", upload_repo="me/fused")
    assert report.uploaded in repr(report)
    assert not hub.repositories["me/fused"].private
    card = ModelCard(hub.repositories["me/fused"].files["README.md"].decode())
    licence = {"license": "other", "license_name": "acme-1.0", "license_link": "LICENSE"}
    assert card.data.to_dict() == licence | {"base_model": "acme/Tiny-1M", "tags": ["lorafuse"]}
    assert "- `'<b>`, at the scale 0.25\n- `code`, at the scale 1\n" in card.text
    assert "scores" not in card.text and os.getcwd() not in card.content


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [
        ({"HF_TOKEN": ""}, {}, "needs a token"),
        ({"HF_TOKEN": "expired"}, {}, "HTTP 401"),
        ({"HF_TOKEN": READ_TOKEN}, {}, "HTTP 403"),
        ({"HF_TOKEN": READ_TOKEN}, {"upload_repo": "me/public"}, "HTTP 403"),
        ({"HF_HUB_OFFLINE": "1"}, {}, "HF_HUB_OFFLINE is set"),
        ({}, {"upload_repo": "me/public", "private": True}, "is public.*private=True"),
        ({}, {"upload_repo": "fused"}, "ORG/NAME"),
        ({}, {"upload_repo": "me/fused@v2"}, "ORG/NAME"),
    ],
)
def test_the_token_and_the_repository_are_checked_before_fusing(
    hub: MockHub,
    monkeypatch: pytest.MonkeyPatch,
    variables: dict[str, str],
    options: dict[str, object],
    words: str,
) -> None:
    hub.repositories["me/public"] = Repository()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(lorafuse.Error, match=words):
        lorafuse.fuse("base", "style", "out", **{"upload_repo": "me/fused"} | options)
    assert not Path("out").exists()
    assert hub.repositories == {"me/public": Repository()}


def test_a_failed_upload_keeps_the_output_and_can_be_repeated(hub: MockHub) -> None:
    hub.refuses_commit = lambda: True
    with pytest.raises(lorafuse.Error, match=r"The mock refuses.*kept in out.*overwrite=True"):
        lorafuse.fuse("base", "style", "out", upload_repo="me/fused")
    lorafuse.verify("base", "style", "out")
    hub.refuses_commit = lambda: False
    lorafuse.fuse("base", "style", "out", upload_repo="me/fused", overwrite=True)
    assert hub.repositories["me/fused"].commits == 1


def test_ctrl_c_stops_an_upload_that_waits_for_the_hub(hub: MockHub) -> None:
    stopped, gave_up = threading.Event(), threading.Event()

    def interrupt_and_stall() -> bool:
        os.kill(os.getpid(), signal.SIGINT)
        if not stopped.wait(30):
            gave_up.set()
        return True

    hub.refuses_commit = interrupt_and_stall
    with pytest.raises(KeyboardInterrupt):
        lorafuse.fuse("base", "style", "out", upload_repo="me/fused")
    stopped.set()
    assert not gave_up.is_set()
    lorafuse.verify("base", "style", "out")


@pytest.mark.parametrize("setting", [{"transfer": "basic"}, {"large_file_mode": "regular"}])
def test_a_large_shard_goes_by_xet_or_not_at_all(hub: MockHub, setting: dict[str, str]) -> None:
    models.write_model(Path("larger"), extra={"table": mx.zeros(11 << 20, mx.uint8)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, *next(iter(setting.items())))
        with pytest.raises(lorafuse.Error, match="by Xet"):
            lorafuse.fuse("larger", "code", "out", upload_repo="me/fused")
    assert hub.repositories["me/fused"].commits == 0
    lorafuse.fuse("larger", "code", "out", upload_repo="me/fused", overwrite=True)
    assert as_on_the_hub("out").items() <= hub.repositories["me/fused"].files.items()
