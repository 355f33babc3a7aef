//! The direction of the imports in `src/`, which docs/architecture.md describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;
use walkdir::WalkDir;

/// From the lowest.
const LAYERS: [&[&str]; 12] = [
    &["common"],
    &["io", "mlx"],
    &["linalg", "record"],
    &["catalog"],
    &["codec", "update", "family"],
    &["container", "dialect"],
    &["adapter"],
    &["plan"],
    &["exec"],
    &["ops"],
    &["hub"],
    &["api"],
];

type Module = Vec<String>;

/// Each module of the library, with every path that it names through `crate` or `super`.
fn imports() -> Vec<(Module, Module)> {
    let pattern = Regex::new(r"\b((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?").unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut imports = Vec::new();
    for file in WalkDir::new(&source).into_iter().map(|entry| entry.unwrap().into_path()) {
        let relative = file.strip_prefix(&source).unwrap().with_extension("");
        let parts = relative.iter().map(|part| part.to_str().unwrap().to_owned());
        let own: Module = parts.filter(|part| part != "mod").collect();
        let is_exempt = |part: &String| ["lib", "main", "cli", "tests"].contains(&part.as_str());
        if file.is_dir() || own.iter().any(is_exempt) {
            continue;
        }
        let text = fs::read_to_string(file).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
        for found in pattern.captures_iter(&code.replace("(crate)", "").replace("(super)", "")) {
            for item in found.get(2).map_or("", |items| items.as_str()).split(',') {
                let mut path = own.clone();
                for part in found[1].split("::").chain(item.trim().split("::")) {
                    match part {
                        "crate" => path.clear(),
                        "super" => drop(path.pop()),
                        "self" | "" => {}
                        name => path.push(name.into()),
                    }
                }
                imports.extend((!path.is_empty()).then(|| (own.clone(), path)));
            }
        }
    }
    imports
}

#[test]
fn imports_point_down_and_never_through_the_crate_root() {
    let layer = |module: &Module| LAYERS.iter().position(|names| names.contains(&&*module[0]));
    let mut wrong = imports();
    assert!(wrong.len() > 500);
    wrong.retain(|(from, to)| layer(from).zip(layer(to)).is_none_or(|(from, to)| from < to));
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn siblings_do_not_import_each_other_in_a_circle() {
    // An import joins the two children of the nearest folder that holds both of its ends.
    let mut needs = BTreeMap::<_, BTreeSet<_>>::new();
    for (from, to) in imports() {
        if let Some(at) = from.iter().zip(&to).position(|(one, other)| one != other) {
            needs.entry(from[..=at].join("::")).or_default().insert(to[..=at].join("::"));
        }
    }
    assert!(needs["ops"].contains("plan") && needs["api::plan"].contains("api::weights"));
    // What needs nothing that is left, or is needed by nothing, is on no circle.
    for _ in 0..needs.len() {
        let before = needs.clone();
        needs.retain(|module, needed| {
            needed.retain(|other| before.contains_key(other));
            !needed.is_empty() && before.values().any(|others| others.contains(module))
        });
    }
    assert!(needs.is_empty(), "{needs:#?}");
}
