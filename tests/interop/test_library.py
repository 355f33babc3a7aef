"""The `generate` example, on the library alone, decodes like transformers with PEFT."""

import json
import subprocess
from pathlib import Path

from language_model import PROMPT, TOKEN_COUNT, Trained, greedy, load


def test_generate_matches_peft_and_after_unloading_the_base(binary: Path, gpt2: Trained) -> None:
    command = [binary.parent / "examples" / "generate", "--model", gpt2.base]
    command += ["--adapter", gpt2.adapter, "--prompt", PROMPT, "--count", str(TOKEN_COUNT)]
    output = subprocess.check_output([*command, "--unload", "--ids"], timeout=300)
    adapted, unloaded = map(json.loads, output.splitlines())

    prompt = gpt2.encode(PROMPT)
    assert adapted == greedy(gpt2.unmerged(), prompt)
    assert unloaded == greedy(load(gpt2.base), prompt)
    assert adapted != unloaded
