"""Writes what lorafuse needs to know about transformers' models to src/family/transformers.json.

For a new release, change its version in requirements.txt, and from the repository's root run:

    uv run --no-project --with-requirements tools/transformers_facts/requirements.txt \\
        tools/transformers_facts/extract.py

It takes about three minutes, and lists the classes that it could not build.

The file is {"transformers": VERSION, "rules": {...}, "types": {...}}, with one entry to a line.
A field that is empty, false or at its default is left out.

TYPES, by `model_type`:

    tied                 The default of `tie_word_embeddings`. With "always", the flag is ignored,
                         and two tensors are untied only if both are stored and they differ.
    also_tied_by         Nested configs whose flag, if true, switches this level's flag on.
    flag_changes_output  The flag also changes the forward pass, so it must be left as it is.
    tasks                The class for each task, such as `causal_lm`. `base` has no head.
    classes              By name, including those that are only parts of others.

A class uses in-memory names that start at itself, and says nothing of what is inside its parts:

    prefix      Its `base_model_prefix`; "model" by default.
    parts       The models nested in it, by path. CLASS shares its type and config. With
                [CLASS, TYPE, FIELD], the part's config is in FIELD, or is the same if that is "".
                CLASS and TYPE are those of a default config; a checkpoint may name another type.
    head        The modules that it has beside its base model.
    ties        {FOLLOWER: LEADER}: tensors that are one while the flag of its config is on.
    shared      Patterns for tensors that the flag ties between layers, as the config decides.
    sizes       For each table or output layer outside the layers, the field that states its rows,
                or [FIELD, N] if it has N more than that. "num_labels" is the size of `id2label`.
    normed_tables
                Embeddings that normalise what they look up. PEFT adds an update after that, so
                no table gives the same result.
    see         The class is described under this other type, and loads that type's nested config.
    incomplete  It could not be built, so only its prefix and its own ties are known.

RULES, by class name or model type, turn on-disk names into in-memory names. An entry is a list, or
the name of another entry with the same list. A model takes the rules of its class or else of its
type, then those of each part, applied below the part's path, and last those named `legacy`. A
part's rules are skipped if a model around it took the same entry. Patterns are searched for
anywhere in a key, and a few need look-around.

    {"from": PATTERN, "to": TEXT}
        A rename. Every one is applied, in order. `${1}` is the pattern's first group, which
        `"divide": N` divides by N, rounding down. With `"if": PATTERN`, the rule applies only
        if some key of the checkpoint, as renamed so far, matches that pattern.
    {"from": PATTERN, "unsupported": NAME}
        A rename that these rules cannot express. A key that matches must not be changed.
    {"join": [PATTERN, ...], "into": [TEXT, ...], "steps": [STEP, ...]}
        Applies after all renames, and only the first that matches does. The keys that differ only
        in the matched text are the inputs, by pattern and then by number. The outputs are named by
        putting each TEXT in its place.

A step is {"op": NAME, ...}, and acts on the results of the step before it:

    stack                The inputs of each pattern become one tensor, along a new first axis.
    concatenate          All are joined along `axis`.
    chunk                One is cut along `axis` into equal parts, one for each output.
    split                The same, but each part has the size that the model gives that output.
    transpose            `axes` are swapped.
    transpose_if_needed  The same, unless the tensor already has the shape that the model wants.
    deinterleave         Along `axis`, the even entries come first and then the odd ones.
    deinterleave_heads   The same within each head's rows. `heads` is the config's field for their
                         number, and `only` limits the step to outputs with these words in them.
    truncate             Rows of padding are dropped from the end.
    dequantize           Nothing, if only the first pattern has an input. The others are scales.
    unsupported          A step that cannot be expressed, so the inputs must not be changed.
"""

import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

import classes
import conversions
import tie_flag
import tracing

OUTPUT = Path(__file__).parents[2] / "src/family/transformers.json"

Facts = dict[str, Any]


def task_classes() -> dict[str, dict[str, str]]:
    """For each model type, the class that transformers loads for each task."""
    tasks: dict[str, dict[str, str]] = defaultdict(dict)
    for table in sorted(vars(modeling_auto)):
        if table.startswith("MODEL_") and table.endswith("_MAPPING_NAMES"):
            task = table.removesuffix("_MAPPING_NAMES").removeprefix("MODEL").removeprefix("_FOR_")
            for model_type, names in getattr(modeling_auto, table).items():
                first = names if isinstance(names, str) else names[0]
                tasks[model_type][task.lower() or "base"] = first
    return tasks


def is_model_class(value: Any) -> bool:
    """A class whose dependencies are not installed is a placeholder, and does not count."""
    return isinstance(value, type) and issubclass(value, transformers.PreTrainedModel)


def public_classes(config_class: Any) -> list[Any]:
    """The models that the package of this config offers for it, whether or not a task has them."""
    package = sys.modules[config_class.__module__.rpartition(".")[0]]
    homes = package._class_to_module.items()
    found = [getattr(package, name) for name, home in homes if home.startswith("modeling_")]
    return [
        model_class
        for model_class in filter(is_model_class, found)
        if model_class.config_class is config_class
        and "pretrainedmodel" not in model_class.__name__.lower()
    ]


def survey() -> dict[str, Facts]:
    """Builds each class that was not already seen as a part of another, and notes its facts."""
    all_tasks = task_classes()
    types: dict[str, Facts] = defaultdict(lambda: {"classes": {}})
    failures = []
    for model_type in sorted(transformers.CONFIG_MAPPING):
        config_class, tasks = transformers.CONFIG_MAPPING[model_type], all_tasks[model_type]
        listed: list[Any] = [getattr(transformers, name, None) for name in tasks.values()]
        models = set(filter(is_model_class, listed)) | set(public_classes(config_class))
        types[model_type] |= tie_flag.facts_of(config_class, list(models)) | {"tasks": tasks}
        for model_class in sorted(models, key=lambda model_class: model_class.__name__):
            if model_class.__name__ in types[model_type]["classes"]:
                continue
            try:
                model = tracing.build(model_class, config_class)
                types[model_type]["classes"][model_class.__name__] = classes.facts_of(model)
                for part in filter(classes.is_model, list(model.modules())[1:]):
                    known = types[classes.type_of(part)]["classes"]
                    known.setdefault(type(part).__name__, classes.facts_of(part))
            except Exception as error:
                failures.append((model_type, model_class, repr(error)))

    homes = {name: model_type for model_type in types for name in types[model_type]["classes"]}
    for model_type, model_class, reason in failures:
        name, known = model_class.__name__, types[model_type]["classes"]
        if name not in homes:
            print(f"{name} cannot be built: {reason[:100]}", file=sys.stderr)
            known[name] = classes.declared_facts(model_class)
        elif name in all_tasks[model_type].values():
            known.setdefault(name, {"see": homes[name]})
    return {
        model_type: {name: value for name, value in facts.items() if value}
        for model_type, facts in types.items()
    }


def without_repeats(rules: dict[str, list[Facts]]) -> dict[str, list[Facts] | str]:
    """Replaces a list that an earlier name already has with that name."""
    first: dict[str, str] = {}
    owners = {name: first.setdefault(json.dumps(rules[name]), name) for name in sorted(rules)}
    return {name: rules[name] if owner == name else owner for name, owner in owners.items()}


def section(entries: Facts) -> str:
    """A JSON object with one entry to a line."""
    lines = [
        f"{json.dumps(name)}:{json.dumps(value, separators=(',', ':'), sort_keys=True)}"
        for name, value in sorted(entries.items())
    ]
    return "{\n" + ",\n".join(lines) + "\n}"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    rules, types = without_repeats(conversions.all_rules()), survey()
    OUTPUT.parent.mkdir(exist_ok=True)
    OUTPUT.write_text(
        f'{{"transformers":"{transformers.__version__}",\n'
        f'"rules":{section(rules)},\n'
        f'"types":{section(types)}}}\n'
    )
    print(f"Wrote {len(types)} model types and {len(rules)} lists of rules to {OUTPUT}")


if __name__ == "__main__":
    main()
