"""Time lorafuse beside copies, PEFT and mlx-lm on a model shaped like Llama 3.2 1B.

Prints Markdown to stdout and progress to stderr. Needs Linux, GNU time, the packages in
bench/requirements.txt, and the release builds that docs/performance.md shows. The gguf section
also needs llama.cpp's programs on PATH.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import adapter_sections
import diffusion_sections
import export_sections
import factor_sections
import gguf_sections
import library_sections
import method_sections
import planning_sections
import reflink_sections
import report
import stored_sections
from fixtures import Fixtures, Shape
from settings import Settings

RELEASE = Path(__file__).resolve().parent.parent / "target" / "release"

# Each section, and the option that names the program it runs, if that is not Python.
SECTIONS = {
    "export": (export_sections.export, "binary"),
    "dora": (export_sections.dora, "binary"),
    "methods": (method_sections.methods, "binary"),
    "scale": (export_sections.scale, "binary"),
    "quantized": (export_sections.quantized, "binary"),
    "stored": (stored_sections.stored, "binary"),
    "quantize": (export_sections.quantize, "binary"),
    "gguf": (gguf_sections.export, "binary"),
    "diffusion": (diffusion_sections.export, "binary"),
    "reflink": (reflink_sections.reflink, "binary"),
    "factors": (factor_sections.factors, "binary"),
    "rank": (adapter_sections.rank, "binary"),
    "extract": (adapter_sections.extract, "binary"),
    "planning": (planning_sections.planning, "binary"),
    "limits": (planning_sections.limits, "binary"),
    "load": (library_sections.load, "probe"),
    "engine": (library_sections.engine, "engine"),
    "python": (library_sections.python, None),
    "apply": (library_sections.apply, "probe"),
}
ON_REQUEST = ("scale", "reflink", "methods")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work",
        type=Path,
        required=True,
        metavar="DIR",
        help="where inputs are kept and outputs written, on the disk to measure (needs 17 GB)",
    )
    parser.add_argument(
        "--binary",
        type=Path,
        default=RELEASE / "lorafuse",
        metavar="PATH",
        help="the lorafuse command (default: the release build)",
    )
    parser.add_argument(
        "--probe",
        type=Path,
        default=RELEASE / "examples" / "measure",
        metavar="PATH",
        help="the measure example (default: the release build)",
    )
    parser.add_argument(
        "--engine",
        type=Path,
        default=RELEASE / "engine",
        metavar="PATH",
        help="the program in examples/engine (default: the release build)",
    )
    parser.add_argument(
        "--repeat",
        type=int,
        default=5,
        metavar="N",
        help="runs of each copy and of lorafuse (default: 5); PEFT and mlx-lm run once",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=SECTIONS,
        help="a section to run, repeatable (default: all but scale, which needs 55 GB, and "
        "reflink, which needs --work on XFS or Btrfs)",
    )
    parser.add_argument("--skip-peers", action="store_true", help="do not time the other tools")
    arguments = parser.parse_args()

    if sys.platform != "linux":
        parser.error("the benchmark runs on Linux only")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    arguments.only = arguments.only or [name for name in SECTIONS if name not in ON_REQUEST]
    for name in arguments.only:
        option = SECTIONS[name][1]
        if option is None and not importlib.util.find_spec("lorafuse"):
            parser.error(f"the section {name} needs the Python package: run `pip install .`")
        if option and not (program := getattr(arguments, option)).is_file():
            parser.error(
                f"{program} is missing: build it as docs/performance.md shows, or pass --{option}"
            )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    settings = Settings(
        fixtures=Fixtures(work, Shape()),
        binary=arguments.binary.resolve(),
        probe=arguments.probe.resolve(),
        engine=arguments.engine.resolve(),
        repeat=arguments.repeat,
        peers=not arguments.skip_peers,
    )
    report.paragraph("# Speed")
    report.machine(work)
    if settings.peers:
        report.peer_versions()
    report.paragraph(
        f"Times of the copies and of lorafuse are the median and range of {settings.repeat} "
        "interleaved runs; PEFT and mlx-lm run once. An export is timed from the start of its "
        "process until its output is flushed to disk. Inputs are in the page cache unless a "
        "heading says otherwise. Peak memory is the largest resident set of any run."
    )
    for name in arguments.only:
        SECTIONS[name][0](settings)


if __name__ == "__main__":
    main()
