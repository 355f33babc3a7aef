"""What the wheel installs: the command, the link to MLX and the types."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
import pytest

import models
from models import INSTALLED, command, files, python

FUSE = ["fuse", "--model", "base", "--adapter", "style", "--output"]


def test_the_installed_command_writes_the_same_bytes_with_the_same_exit_codes() -> None:
    assert command(*FUSE, "ours", program=INSTALLED).returncode == 0
    assert command(*FUSE, "ours", program=INSTALLED).returncode == 1
    assert command("fuse", "--bits", "7", program=INSTALLED).returncode == 2
    command(*FUSE, "theirs")
    assert files("ours") == files("theirs")
    version = f"lorafuse {importlib.metadata.version('lorafuse')} (MLX {mx.__version__})\n"
    assert command("--version", program=INSTALLED).stdout == version


def test_a_closed_stream_does_not_lead_into_the_output() -> None:
    subprocess.run(
        ["sh", "-c", 'exec "$@" -vv >&- 2>&- <&-', "-", INSTALLED, *FUSE, "ours"], check=True
    )
    command(*FUSE, "theirs")
    assert files("ours") == files("theirs")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_commands_writing_and_leaves_nothing(number: int) -> None:
    models.write_large(256)
    before = sorted(os.listdir())
    line = [INSTALLED, "fuse", "--model=large", "--adapter=large-adapter", "--output=out", "--json"]
    process = subprocess.Popen([*line, "--threads=1"], stdout=subprocess.PIPE)
    while process.poll() is None and sorted(os.listdir()) == before:
        time.sleep(0.005)
    process.send_signal(number)
    assert json.loads(process.communicate()[0])["problems"][0]["kind"] == "cancelled"
    assert (process.returncode, sorted(os.listdir())) == (-number, before)


def test_ctrl_c_ends_the_command_at_once_when_it_is_not_writing() -> None:
    models.write_large(256)
    line = [INSTALLED, "verify", "--model=large", "--adapter=large-adapter", "--fused=large", "-v"]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stderr.readline()
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    assert (process.returncode, output) == (-signal.SIGINT, b"")
    assert b"KeyboardInterrupt" not in errors


def test_a_process_holds_one_mlx_and_needs_neither_numpy_nor_torch() -> None:
    done = python("""
        import sys
        sys.modules["numpy"] = sys.modules["torch"] = None
        import lorafuse
        lorafuse.fuse_into(lorafuse.load("base", "style"), "code", config=None)
        print(*{line.split(maxsplit=5)[5] for line in open("/proc/self/maps") if "libmlx" in line})
    """)
    assert done.stdout.strip() == str(Path(mx.__file__).with_name("lib") / "libmlx.so"), done.stderr


@pytest.mark.parametrize(
    ("core", "words"),
    [
        ("raise ImportError('libmlx.so: no such file')", "libmlx.so: no such file"),
        ("__version__ = '0.31.0'", "0.31.0 is installed"),
    ],
)
def test_a_missing_or_wrong_mlx_gives_the_pip_line(
    core: str, words: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    Path("other/mlx").mkdir(parents=True)
    Path("other/mlx/__init__.py").touch()
    Path("other/mlx/core.py").write_text(core)
    monkeypatch.setenv("PYTHONPATH", "other")
    ran = command(*FUSE, "out", "--json", program=INSTALLED)
    called = python("import lorafuse; lorafuse.load('base', 'style')")
    assert json.loads(ran.stdout)["problems"][0]["kind"] == "mlx"
    assert "Traceback" not in ran.stderr
    for done in ran, called:
        assert done.returncode == 1
        assert words in done.stderr
        assert f'pip install "mlx[cpu]=={mx.__version__}"' in done.stderr


def test_the_types_are_strict_and_match_the_module() -> None:
    Path("use.py").write_text(
        "import lorafuse\n"
        "count: int = len(lorafuse.load('a', [('b', 0.5), 'c'], stage=(0, 2)).report.warnings)\n"
        "lorafuse.check('a', 'b', no_such_flag=True)  # type: ignore[call-arg]\n"
    )
    Path("mypy.ini").write_text("[mypy]\nstrict = True\n[mypy-mlx_lm.*]\nfollow_imports = skip\n")
    stubtest = ["mypy.stubtest", "--mypy-config-file", "mypy.ini", "lorafuse"]
    for line in ["mypy", "-p", "lorafuse", "-m", "use"], stubtest:
        done = subprocess.run([sys.executable, "-m", *line], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
