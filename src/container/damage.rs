//! Finds the side files that a clone, a download or a full disk has left unusable.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde::de::IgnoredAny;

use super::files::DOWNLOAD_MARKERS;
use crate::common::error::{Error, ErrorKind, Result};
use crate::common::limits;
use crate::io::header::{self, LFS_POINTER};
use crate::io::input::Input;
use crate::io::{json, torch};

/// A JSON file of this size is slow to parse, so a quicker check is tried first.
const LARGE: u64 = 1 << 20;

/// Refuses a file that has a downloader's marker beside it. aria2 gives a file its full length at
/// the start, so nothing else would show that parts of it are still zeros.
pub fn check_is_downloaded(file: &Path, kind: ErrorKind) -> Result<()> {
    for ending in DOWNLOAD_MARKERS {
        let mut marker = file.as_os_str().to_owned();
        marker.push(ending);
        if Path::new(&marker).exists() {
            let (file, marker) = (file.display(), marker.display());
            let remedy = "finish the download, or remove that marker if the file is whole";
            let message = format!(
                "{file} may be unfinished, as a downloader has left {marker} beside it; {remedy}"
            );
            return Err(Error::new(kind, message));
        }
    }
    Ok(())
}

/// Refuses a file that may still be downloading, or only stands for one that Git LFS has not fetched.
pub fn check_is_fetched(path: &Path, kind: ErrorKind) -> Result<()> {
    check_is_downloaded(path, kind)?;
    let input = Input::at(path)?;
    if input.read(0, LFS_POINTER.len().min(input.len() as usize))? != LFS_POINTER {
        return Ok(());
    }
    let what = "is a Git LFS pointer and not the file itself; run `git lfs pull` in its repository";
    Err(Error::new(kind, format_args!("{} {what}", path.display())))
}

/// Refuses those files too, and one that is empty or stops short of where its format ends.
pub fn check(path: &Path, kind: ErrorKind) -> Result<()> {
    check_is_fetched(path, kind)?;
    let input = Arc::new(Input::at(path)?);
    let damaged = |what: &str| {
        Error::new(kind, format_args!("{} {what}; fetch or save it again", path.display()))
    };
    if input.len() == 0 {
        return Err(damaged("is empty"));
    }
    let is_whole = match path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => return header::read(&input, kind).map(drop),
        Some("json") if input.len() >= LARGE && is_indented_and_closed(&input)? => true,
        Some("json") => return json::read::<IgnoredAny>(path, kind).map(drop),
        Some("bin") => match torch::read(&input) {
            // The file is only copied, so it may well be in a form that we cannot read.
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            _ => true,
        },
        Some("jinja") => is_whole_template(&json::read_text(path, kind)?),
        Some("model" | "spm") if input.len() <= limits::JSON_BYTES => {
            is_whole_sentencepiece(&input.read(0, input.len() as usize)?)
        }
        _ => true,
    };
    if is_whole { Ok(()) } else { Err(damaged("is cut short")) }
}

/// Whether a file is indented JSON that is complete. In such a file only the final brace begins a
/// line, so it is enough to read the first and the last few bytes.
fn is_indented_and_closed(input: &Input) -> Result<bool> {
    let (start, end) = (input.read(0, 3)?, input.read(input.len() - 4, 4)?);
    Ok(start == b"{\n " && end.trim_ascii_end().ends_with(b"\n}"))
}

/// Whether a Jinja template closes its last tag, and ends every block that it begins.
fn is_whole_template(text: &str) -> bool {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        let comment = r"\{#.*?#\}";
        let raw = r"\{%[-+]?\s*raw\b.*?endraw\s*[-+]?%\}";
        let inside = r#"(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'"])*?"#;
        let tags = format!(r"\{{\{{{inside}\}}\}}|\{{%[-+]?\s*(?<word>\w*){inside}%\}}");
        Regex::new(&format!(r"(?s){comment}|{raw}|{tags}|(?<open>\{{[{{%#])"))
            .expect("a valid pattern")
    });
    let mut depth = 0_isize;
    for tag in TAG.captures_iter(text) {
        match tag.name("word").map(|word| word.as_str()) {
            Some("if" | "for" | "macro") => depth += 1,
            Some("endif" | "endfor" | "endmacro") => depth -= 1,
            _ if tag.name("open").is_some() => return false,
            _ => {}
        }
    }
    depth <= 0
}

/// A SentencePiece model is a protocol buffer: a record for each piece, and then its settings.
/// tiktoken's files have the same names, and are text that does not begin with a piece's tag.
fn is_whole_sentencepiece(mut bytes: &[u8]) -> bool {
    const PIECE: u8 = 0x0a;
    let mut last = None;
    while let [tag, rest @ ..] = bytes {
        let is_record = tag & 0x87 == 2;
        if !is_record || (last.is_none() && *tag != PIECE) {
            return true;
        }
        // The length has seven bits to a byte, the lowest first.
        let Some(end) = rest.iter().take(4).position(|byte| *byte < 0x80) else { return false };
        let len =
            rest[..=end].iter().rev().fold(0, |len, byte| len << 7 | usize::from(byte & 0x7f));
        let Some(after) = rest.get(end + 1 + len..) else { return false };
        (last, bytes) = (Some(*tag), after);
    }
    last != Some(PIECE)
}
