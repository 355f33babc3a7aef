"""Step two of the sweep: fuses every generated case and says which come out wrong or are refused.

    judge.py FOLDER LORAFUSE [MODEL_TYPE]...

It needs only numpy. The exit status is 1 if a result is wrong or if lorafuse crashes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLAG = "tie_word_embeddings"
DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2"}

VERDICTS = ["right", "rightly refused", "refused", "wrong", "crashed"]

Tensors = dict[str, NDArray[Any]]
Json = dict[str, Any]


def read_tensors(*files: Path) -> Tensors:
    tensors = {}
    for file in files:
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, last = (start + offset for offset in entry["data_offsets"])
                values = np.frombuffer(data[first:last], DTYPES.get(entry["dtype"], "u1"))
                tensors[name] = values.reshape(entry["shape"])
    return tensors


def agree(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return one.shape == other.shape and np.allclose(one, other, 1e-4, 1e-5, equal_nan=True)


def is_tied(tie: Json, config: Json) -> bool:
    """The base has this tie, so a flag that the result leaves out is taken to be on."""

    def flag(level: list[str]) -> bool:
        fields = config
        for name in level:
            fields = fields.get(name, {})
        return bool(fields.get(FLAG, True))

    return tie["flags"] is None or any(map(flag, tie["flags"]))


def without_flags(config: Json) -> Json:
    return {
        name: without_flags(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name != FLAG
    }


def faults(case: Json, base: Path, expected: Tensors, output: Path) -> list[str]:
    """How the model that transformers would load from the output differs from the expected one."""
    tensors = read_tensors(*output.glob("*.safetensors"))
    config = json.loads((output / "config.json").read_text())
    found = [f"{name} is not part of the model" for name in tensors if name not in expected]
    if without_flags(config) != without_flags(json.loads((base / "config.json").read_text())):
        found.append(f"the config changed in more than {FLAG}")

    ties = [tie for tie in case["ties"] if is_tied(tie, config)]
    if len(ties) < len(case["ties"]) and case["flag_changes_output"]:
        found.append(f"{FLAG} was switched off, which changes this model's output")
    for tie in ties:
        # Where the flag cannot be switched off, storing both is the only way to untie, and works.
        one, other = tie["keys"]
        if tie["flags"] and not agree(expected[one], expected[other]):
            found.append(f"the config still ties {one} to {other}, which should differ")
    for _ in ties:
        for tie in ties:
            for stored in [tensors[key] for key in tie["keys"] if key in tensors]:
                tensors = dict.fromkeys(tie["keys"], stored) | tensors

    for name, wanted in expected.items():
        if name not in tensors:
            found.append(f"{name} is missing")
        elif not agree(tensors[name], wanted):
            found.append(f"{name} has other values")
    return found


def cannot_be_stored(case: Json, expected: Tensors) -> bool:
    """Whether tensors come to differ that no config of this model can untie."""
    return any(
        (tie["flags"] is None or case["flag_changes_output"])
        and not agree(*(expected[key] for key in tie["keys"]))
        for tie in case["ties"]
    )


def judge(lorafuse: Path, folder: Path, case: Json, adapter: str) -> tuple[str, str]:
    """The verdict on one adapter, and the reason for it."""
    expected = read_tensors(folder / f"{adapter}.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "fused"
        inputs = ["--model", str(folder / "base"), "--adapter", str(folder / adapter)]
        command = [str(lorafuse), "fuse", *inputs, "--output", str(output)]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode == 0:
            found = faults(case, folder / "base", expected, output)
            return ("wrong" if found else "right"), "; ".join(found)
    message = " ".join(run.stderr.split())
    if run.returncode != 1:
        return "crashed", f"exit status {run.returncode}: {message}"
    return ("rightly refused" if cannot_be_stored(case, expected) else "refused"), message


def main() -> int:
    parser = argparse.ArgumentParser(description="Fuse the sweep's cases and judge the results.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("lorafuse", type=Path)
    parser.add_argument("model_types", nargs="*", help="all of them by default")
    arguments = parser.parse_args()

    results: dict[str, list[str]] = defaultdict(list)
    architectures = 0
    every_type = sorted(path.parent.name for path in arguments.folder.glob("[!.]*/case.json"))
    for model_type in arguments.model_types or every_type:
        folder = arguments.folder / model_type
        case = json.loads((folder / "case.json").read_text())
        architectures += bool(case["adapters"])
        for adapter in case["adapters"]:
            verdict, reason = judge(arguments.lorafuse.resolve(), folder, case, adapter)
            results[verdict].append(f"{model_type}/{adapter}: {reason[:240]}")
    if not architectures:
        parser.error(f"{arguments.folder} has no cases; run generate_cases.py first")

    for verdict in VERDICTS[1:]:
        if results[verdict]:
            print(f"{verdict.capitalize()}:", *results[verdict], sep="\n  ", end="\n\n")
    counts = ", ".join(f"{len(results[verdict])} {verdict}" for verdict in VERDICTS)
    print(f"{sum(map(len, results.values()))} adapters on {architectures} architectures: {counts}")
    return 1 if results["wrong"] or results["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
