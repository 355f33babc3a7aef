"""The functions that do what the subcommands do."""

import io
import json
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from typing import Any, get_args, get_type_hints

import pytest

import lorafuse
import models
from models import command, files

INPUTS = ["--model", "base", "--adapter", "style"]


def without_time(report: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in report.items() if name != "seconds"}


def test_each_function_gives_the_commands_json_and_files() -> None:
    blend = [("style", 0.5), Path("code")]
    flags = ["--model", "base", "--adapter", "style:0.5", "--adapter", "code"]
    fuse = ["fuse", *flags, "--output", "out", "--dtype", "bf16", "--stage", "1/2"]
    report = lorafuse.fuse("base", blend, "out", dtype="bf16", stage=(1, 2), overwrite=False)
    Path("out").rename("ours")
    assert without_time(report) == without_time(json.loads(command(*fuse, "--json").stdout))
    assert files("ours") == files("out")

    pairs = [
        (lorafuse.check("base", blend, layers=range(1, 3)), ["check", *flags, "--layers=1..3"]),
        (
            lorafuse.verify("base", blend, "out", stage=(1, 2)),
            ["verify", *flags, "--fused", "out", "--stage", "1/2"],
        ),
        (lorafuse.inspect("style"), ["inspect", "style"]),
        (lorafuse.inspect(Path("out")), ["inspect", "out"]),
        (
            lorafuse.convert(blend, "blend", to="mlx", model="base"),
            ["convert", *flags, "--to", "mlx", "--output", "blend", "--overwrite"],
        ),
    ]
    converted = files("blend")
    for report, line in pairs:
        assert report == json.loads(command(*line, "--json").stdout)
        assert repr(report) == command(*line).stdout.rstrip()
    assert files("blend") == converted


def test_extracting_and_cutting_ranks_give_the_commands_json_and_files() -> None:
    lorafuse.fuse("base", "style", "tuned", dtype="f32")
    extract = "extract --model base --tuned tuned --energy 0.9999"
    convert = "convert --adapter style --adapter code --to peft --method dare --density 1"
    calls = {
        extract: lambda: lorafuse.extract("base", "tuned", "out", energy=0.9999, overwrite=True),
        f"{convert} --rank 8": lambda: lorafuse.convert(
            ["style", "code"], "out", to="peft", method="dare", density=1, rank=8, overwrite=True
        ),
    }
    for line, call in calls.items():
        printed = command(*line.split(), "--output", "out", "--overwrite", "--json").stdout
        written = files("out")
        shutil.rmtree("out")
        with warnings.catch_warnings(action="ignore", category=lorafuse.FusionWarning):
            report = call()
        assert report.approximations == json.loads(printed)["approximations"]
        assert report.kept > 0.9 and files("out") == written
        shutil.rmtree("out")


@pytest.mark.parametrize("name", ["fuse", "check", "verify", "inspect", "convert", "extract"])
def test_the_keywords_are_the_commands_flags(name: str) -> None:
    found = re.findall(r"^ +(?:-\w, )?--([\w-]+)", command(name, "--help").stdout, re.MULTILINE)
    flags = {flag.replace("-", "_") for flag in found} - {"json", "verbose", "help", "adapter_path"}
    parameters = get_type_hints(getattr(lorafuse, name))
    (options,) = get_args(parameters.pop("options"))
    assert flags == {*parameters, *options.__annotations__} - {"return", "path"}


def test_fields_are_attributes(capsys: pytest.CaptureFixture[str]) -> None:
    report = lorafuse.fuse(None, ("style", -1), "out")
    assert (report.model, report.adapters[0].scale, len(report.tensors)) == ("base", -1.0, 8)
    assert "declared base" in capsys.readouterr().err
    assert not hasattr(report, "tensor")


def test_odd_paths_stay_paths() -> None:
    Path("code").rename("style:2")
    Path("base").rename("-base")
    output = os.fsdecode(b"--out \xc3\xa9")
    assert lorafuse.inspect("-base").type == "model"
    assert lorafuse.fuse("-base", Path("style:2"), output).adapters[0].source == "style:2"
    assert Path(output, "model.safetensors").exists()


def test_a_remedy_is_spelled_as_an_argument_and_works() -> None:
    lorafuse.fuse("base", "style", "out")
    with pytest.raises(lorafuse.Error, match="overwrite=True") as raised:
        lorafuse.fuse("base", "code", "out")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.kind, str(copy)) == ("destination", raised.value.problems[0].message)
    lorafuse.fuse("base", "code", "out", overwrite=True)
    lorafuse.verify("base", "code", "out")


def test_renaming_and_choosing_a_tokenizer() -> None:
    pairs = {f"student.{name}": pair for name, pair in models.factors("style").items()}
    models.write_peft(Path("wrapped"), "", pairs)
    Path("words").mkdir()
    models.write_tokenizer(Path("words"), chat_template="{{ messages }}")
    with pytest.raises(lorafuse.Error, match=r"rename=\{") as raised:
        lorafuse.check("base", "wrapped")
    assert raised.value.kind == "mismatch"
    lorafuse.fuse("base", "wrapped", "out", rename={"student.model": "model"}, tokenizer="words")
    assert models.contents(models.read("out")) == models.contents(lorafuse.load("base", "style"))
    assert files("out")["tokenizer_config.json"] == files("words")["tokenizer_config.json"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bits": 0}, "'0' for bits: MLX has widths"),
        ({"min_retained": -1}, "for min_retained: expected a number"),
        ({"bits": 4, "dequantize": True}, "bits cannot be used with dequantize"),
        ({"stage": (4, 4)}, "for stage"),
        ({"layers": range(0, 4, 2)}, "for layers"),
        ({"private": True}, "not provided: upload_repo"),
        ({"peer_timeout": 1}, "not provided: distributed"),
    ],
)
def test_a_wrong_value_names_its_keyword(options: dict[str, Any], words: str) -> None:
    with pytest.raises(lorafuse.Error, match=words) as raised:
        lorafuse.fuse("base", "style", "out", **options)
    assert raised.value.kind == "usage"
    assert "--" not in str(raised.value)


def test_wrong_arguments_are_not_taken_for_mlx_lms_defaults() -> None:
    Path("code").rename("adapters")
    with pytest.raises(TypeError, match="'scale'"):
        lorafuse.fuse("base", "style", "out", scale=2)
    for adapter, output in [(None, "out"), ([0.5], "out"), ("style", None)]:
        with pytest.raises(TypeError):
            lorafuse.fuse("base", adapter, output)
    with pytest.raises(lorafuse.Error, match="empty"):
        lorafuse.fuse("base", [], "out")
    assert sorted(os.listdir()) == ["adapters", "base", "style"]


def test_verify_raises_its_findings() -> None:
    with pytest.raises(lorafuse.Error, match="base has 8 problems") as raised:
        lorafuse.verify("base", "style", "base")
    assert raised.value.kind == "missing_update"
    assert models.QUERY in [problem.subject for problem in raised.value.problems]
    assert "is NOT" in repr(raised.value.report)


def test_a_warning_points_at_the_callers_line() -> None:
    lorafuse.fuse("base", "code", "out")
    with pytest.warns(lorafuse.FusionWarning, match="already") as caught:
        report = lorafuse.check("out", "code")
    assert [(it.filename, str(it.message)) for it in caught] == [(__file__, *report.warnings)]


class Screen(io.StringIO):
    def isatty(self) -> bool:
        return True


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_progress_is_shown_and_erased(place: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys, "stderr", screen := Screen() if place == "terminal" else io.StringIO())
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    lorafuse.fuse("base", "style", "out")
    shown = r"(\rWriting \[[= ]+\] \d+/\d+ MB *)+\r +\r"
    assert re.fullmatch("" if place == "log" else shown, screen.getvalue())


@pytest.mark.parametrize("job", ["fuse", "load", "verify"])
def test_ctrl_c_stops_a_call_and_leaves_nothing(job: str, monkeypatch: pytest.MonkeyPatch) -> None:
    models.write_large(256)
    before, lines = sorted(os.listdir()), []

    class Interrupting(Screen):
        def write(self, text: str) -> int:
            lines.append(text)
            if len(lines) == 1:
                threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
            return len(text)

    monkeypatch.setattr(sys, "stderr", Interrupting())
    rest = {"fuse": ["out"], "load": [], "verify": ["large"]}[job]
    with pytest.raises(KeyboardInterrupt):
        getattr(lorafuse, job)("large", "large-adapter", *rest, threads=1)
    assert sorted(os.listdir()) == before
    assert not any("=" * 20 in line for line in lines)


def test_two_processes_share_an_export() -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        hosts = [[f"127.0.0.1:{server.getsockname()[1]}"] for server in (one, two)]
    models.write_json(Path("hosts.json"), hosts)
    call = "lorafuse.fuse('base', 'style', 'out', distributed=True).get('processes')"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", f"import lorafuse; print({call})"],
            env=os.environ | {"MLX_RANK": rank, "MLX_HOSTFILE": "hosts.json"},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    assert [rank.communicate()[0] for rank in ranks] == [b"2\n", b"None\n"]
    command("fuse", *INPUTS, "--output", "alone")
    assert files("out") == files("alone")
