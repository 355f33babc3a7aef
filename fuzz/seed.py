"""Start the fuzz targets' corpora from real files.

Give folders that each hold a `base` and an `adapter`, such as examples/tiny. Their tensors should
be small: an outline drops any of more than 16 KiB.
"""

import hashlib
import json
import sys
import zipfile
from pathlib import Path

CORPUS = Path(__file__).parent / "corpus"
RULE = "\n--\n"


def add(target: str, content: bytes) -> None:
    (CORPUS / target).mkdir(parents=True, exist_ok=True)
    (CORPUS / target / hashlib.sha1(content).hexdigest()).write_bytes(content)


def outline(folder: Path, config: str) -> str:
    lines = []
    for path in folder.glob("*.safetensors"):
        content = path.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header.pop("__metadata__", None)
        lines += [" ".join(map(str, [k, v["dtype"], *v["shape"]])) for k, v in header.items()]
    fields = json.loads((folder / config).read_bytes())
    return json.dumps({k: v for k, v in fields.items() if v is not None}) + RULE + "\n".join(lines)


def seed(case: Path) -> None:
    for path in (case / "adapter").glob("adapter*.[sb]*"):
        add("weights", path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                add("pickle", archive.read(min(n for n in archive.namelist() if ".pkl" in n)))
    adapter = outline(case / "adapter", "adapter_config.json")
    add("adapter", adapter.encode())
    indexes = [path.read_text() for path in (case / "base").glob("*.index.json")]
    add(
        "checkpoint", RULE.join([adapter, outline(case / "base", "config.json"), *indexes]).encode()
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        seed(Path(argument))
