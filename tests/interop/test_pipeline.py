"""GPT-2 as two processes, each with one stage, decodes as one process does."""

import json
import os
import socket
import subprocess
from pathlib import Path

from language_model import PROMPT, TOKEN_COUNT, Trained


def test_two_stages_give_the_tokens_of_one_process(
    binary: Path, gpt2: Trained, tmp_path: Path
) -> None:
    examples = binary.parent / "examples"
    base = ["--model", gpt2.base, "--prompt", PROMPT, "--count", str(TOKEN_COUNT)]
    adapted = [*base, "--adapter", gpt2.adapter]

    hostfile = tmp_path / "hosts.json"
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        hostfile.write_text(json.dumps([[f"127.0.0.1:{s.getsockname()[1]}"] for s in (a, b)]))
    ranks = [
        subprocess.Popen(
            [examples / "pipeline", *adapted],
            env=os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hostfile)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    (text, first), (_, second) = (rank.communicate(timeout=300) for rank in ranks)

    assert [rank.returncode for rank in ranks] == [0, 0], first + second
    assert "layers 0..6" in first
    assert "layers 6..12" in second
    assert text == subprocess.check_output([examples / "generate", *adapted], text=True)
    assert text != subprocess.check_output([examples / "generate", *base], text=True)
