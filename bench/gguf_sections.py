"""The section that times `lorafuse fuse` on a GGUF file, beside llama.cpp's own tools."""

import math
import statistics
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import contenders
import gguf_files
import report
import spot_check
import tensor_files
import timing
from contenders import COPY
from export_sections import RANK, comparison
from fixtures import SCALE, Fixtures, peft_key, weights
from settings import Settings
from timing import Exporter

KIND = "Q4_K_M"
FILE = "model.gguf"


def _write_model(fixtures: Fixtures, directory: Path) -> None:
    """The dense fixture as llama-quantize stores it. It has no tokenizer, as nothing runs it."""
    shape, source, dense = fixtures.shape, fixtures.model(), directory / "f16.gguf"
    directory.mkdir()
    writer = gguf.GGUFWriter(dense, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    entries = [(e, np.dtype("f2" if len(e.shape) == 2 else "f4")) for e in weights(shape)]
    for entry, dtype in entries:
        name = gguf_files.llama_name(entry.name, shape.layers)
        writer.add_tensor_info(name, entry.shape, dtype, math.prod(entry.shape) * dtype.itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for entry, dtype in entries:
        writer.write_tensor_data(tensor_files.read(source, entry.name).astype(dtype))
    writer.close()
    timing.execute([gguf_files.program("llama-quantize"), dense, directory / FILE, KIND])
    dense.unlink()


def _write_adapter(fixtures: Fixtures, directory: Path) -> None:
    shape, source = fixtures.shape, fixtures.adapter("peft", RANK)

    def read(module: str, factor: str) -> tensor_files.Array:
        return tensor_files.read(source, peft_key(module, f"lora_{factor}.weight"))

    factors = {m: (read(m, "A"), SCALE * read(m, "B")) for m in shape.targets()}
    directory.mkdir()
    gguf_files.write_adapter(directory / FILE, factors, shape.layers, shape.hidden // shape.heads)


def export(settings: Settings) -> None:
    fixtures = settings.fixtures
    folder = fixtures.cached(f"gguf-{KIND}", partial(_write_model, fixtures))
    converted = fixtures.cached(f"gguf-r{RANK}", partial(_write_adapter, fixtures))
    model, adapter = folder / FILE, fixtures.adapter("peft", RANK)
    findings = []

    def check(exporter: Exporter, output: Path) -> None:
        if exporter.name == COPY:
            return
        share = statistics.median(gguf_files.retained(model, converted / FILE, output, every=15))
        if exporter.name.startswith("lorafuse") and not abs(share - 1) <= spot_check.TOLERANCE:
            raise SystemExit(f"lorafuse's GGUF output retains {share:.2f} of the update")
        findings.append(f"{exporter.name} {share:.2f}")

    command = contenders.lorafuse(settings.binary, model, adapter).command
    fuse = Exporter("lorafuse", command, [folder, adapter])
    fast = [contenders.copy(folder, fixtures.work), fuse, *contenders.with_avx2(fuse)]
    runs = timing.race(fast, fixtures.work, settings.repeat, check, name=FILE)
    if settings.peers:
        command = gguf_files.export_and_quantize(model, converted / FILE, KIND)
        route = Exporter("`llama-export-lora` + `llama-quantize`", command, [folder, converted])
        runs |= timing.race([route], fixtures.work, 1, check, name=FILE)
    report.paragraph(f"## Export, GGUF at {KIND}, rank {RANK}")
    comparison(runs)
    report.paragraph(
        f"Model {report.megabytes(model.stat().st_size)}. Median share of the update retained in "
        f"every fifteenth adapted tensor: {'; '.join(findings)}."
    )
