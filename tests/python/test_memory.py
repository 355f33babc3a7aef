"""`load` and `fuse_into`."""

import copy
import warnings
from pathlib import Path
from typing import Any

import mlx.core as mx
import pytest

import lorafuse
import models
from models import QUERY, config_of, contents, python, read


def test_load_adds_the_scaled_updates_to_the_base() -> None:
    weights, expected = lorafuse.load("base", [("style", 0.5), ("code", -1)]), read("base")
    for seed, scale in [("style", 0.5), ("code", -1)]:
        for module, (a, b) in models.factors(seed).items():
            expected[f"{module}.weight"] += scale * models.SCALE * (b @ a)
    assert weights.keys() == expected.keys()
    assert all(mx.allclose(weights[name], expected[name], atol=1e-6) for name in expected)
    assert weights.config == config_of("base")
    assert repr(weights.report).startswith("Fused 8 tensors in memory")


@pytest.mark.parametrize(
    "options", [{}, {"bits": 8}, {"dequantize": True, "dtype": "bf16"}, {"stage": (1, 4)}]
)
def test_every_way_gives_the_same_bytes_and_config(options: dict[str, Any]) -> None:
    models.write_model(Path("packed"), quantized=True)
    lorafuse.fuse("packed", "code", "out", **options)
    loaded = lorafuse.load("packed", "code", **options)
    assert (contents(loaded), loaded.config) == (contents(read("out")), config_of("out"))

    weights, config = read("packed"), config_of("packed")
    if "stage" in options:
        weights = {name: weights[name] for name in loaded}
    report = lorafuse.fuse_into(weights, "code", config=config, **options)
    assert (contents(weights), report.config) == (contents(loaded), loaded.config)
    assert config == config_of("packed")


def test_tensors_of_every_kind_are_carried() -> None:
    extra = {"step": mx.array(7), "none": mx.zeros((0, 3)), "mask": mx.array([True, False])}
    models.write_model(Path("odd"), extra=extra | {"phase": mx.array([1 + 2j])})
    loaded, weights = lorafuse.load("odd", "code"), read("odd")
    lorafuse.fuse_into(weights, "code", config=None)
    assert contents(loaded) == contents(weights)
    assert contents(extra).items() <= contents(loaded).items()


def test_untying_shows_in_the_config() -> None:
    head = (models.noise("A", models.RANK, models.HIDDEN), models.noise("B", models.WORDS, 4))
    models.write_peft(Path("head"), "", {"lm_head": head})
    weights = lorafuse.load("base", "code")
    assert weights.config["tie_word_embeddings"] is True
    report = lorafuse.fuse_into(weights, "head", config=weights.config)
    assert report.config["tie_word_embeddings"] is weights.config["tie_word_embeddings"] is False
    expected = weights["model.embed_tokens.weight"] + models.SCALE * (head[1] @ head[0])
    assert mx.allclose(weights["lm_head.weight"], expected, atol=1e-6)


def test_fuse_into_replaces_only_what_changes_and_writes_to_no_array() -> None:
    weights = read("base")
    # The same values, stored by columns.
    weights[QUERY] = mx.contiguous(weights[QUERY].T).T
    before = dict(weights)
    report = lorafuse.fuse_into(weights, "code", config=config_of("base"))
    replaced = {name for name in weights if weights[name] is not before[name]}
    assert replaced == {tensor.name for tensor in report.tensors}
    assert contents(before) == contents(read("base"))
    assert contents(weights) == contents(lorafuse.load("base", "code"))


def test_after_any_error_the_dict_is_as_it_was() -> None:
    weights, config = read("base"), config_of("base")
    before = copy.copy(weights)
    with pytest.raises(lorafuse.Error) as raised:
        lorafuse.fuse_into(weights, ("code", 1e-12), config=config, min_retained=0.9)
    assert raised.value.kind == "update_lost"
    with pytest.raises(lorafuse.Error, match="absent does not exist"):
        lorafuse.fuse_into(weights, ["code", "absent"], config=config)
    with warnings.catch_warnings(action="error"), pytest.raises(lorafuse.FusionWarning):
        lorafuse.fuse_into(weights, ("code", 1e-12), config=config)
    with pytest.raises(TypeError, match="'list'"):
        lorafuse.fuse_into(weights | {"list": [1.0]}, "code", config=config)
    assert all(weights[name] is before[name] for name in {*weights, *before})


def test_no_tensor_is_held_twice() -> None:
    models.write_large(1, side=8192)
    done = python("""
        import lorafuse
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        lorafuse.load("base", "code")
        start = peak()
        weights = lorafuse.load("large", "large-adapter", threads=2)
        loaded = peak()
        lorafuse.fuse_into(weights, "large-adapter", config=weights.config, threads=2)
        print(loaded - start, peak() - loaded)
    """)
    assert done.returncode == 0, done.stderr
    # The one weight has 256 MiB, and `fuse_into` makes its successor.
    assert [200 < int(growth) < 320 for growth in done.stdout.split()] == [True, True], done.stdout


def test_running_out_of_memory_is_an_error() -> None:
    models.write_large(2, side=65536)
    done = python("""
        import resource, lorafuse
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        try:
            lorafuse.load("large", "large-adapter")
        except lorafuse.Error as error:
            print(error.kind, len(lorafuse.load("base", "code").report.tensors))
    """)
    assert (done.returncode, done.stdout) == (0, "out_of_memory 8\n"), done.stderr
