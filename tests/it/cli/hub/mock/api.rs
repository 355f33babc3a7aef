//! As much of the hub's HTTP interface as fetching uses.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{Request, Response, xet};
use crate::support::{Folder, snapshot};

/// How many files a page of a listing has. It is small so that most listings take several.
const PAGE: usize = 7;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TAGGED: &str = "fedcba9876543210fedcba9876543210fedcba98";

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Default)]
pub struct Repo {
    pub main: Files,
    tag: Option<(&'static str, Files)>,
    /// If set, the repository is gated: anyone may list it, and files need this token.
    pub token: Option<&'static str>,
    /// Whether its weights are in Xet as well.
    pub has_xet: bool,
    /// Whether its listing shows asterisks for the hashes of weights, as a gated one may.
    pub hides_hashes: bool,
}

impl Repo {
    pub fn of(folder: &Folder) -> Self {
        Self { main: snapshot(folder), ..Self::default() }
    }

    pub fn tagged(self, tag: &'static str, folder: &Folder) -> Self {
        Self { tag: Some((tag, snapshot(folder))), ..self }
    }

    fn at(&self, revision: &str) -> Option<(&'static str, &Files)> {
        let revision = revision.replace("%2F", "/");
        match &self.tag {
            _ if ["main", COMMIT].contains(&&*revision) => Some((COMMIT, &self.main)),
            Some((tag, files)) if [tag, TAGGED].contains(&&*revision) => Some((TAGGED, files)),
            _ => None,
        }
    }
}

/// Whether a file is stored outside git.
fn is_lfs(name: &str) -> bool {
    name.ends_with(".safetensors")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn git_id(content: &[u8]) -> String {
    hex(&Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat()))
}

pub fn etag(name: &str, content: &[u8]) -> String {
    if is_lfs(name) { hex(&Sha256::digest(content)) } else { git_id(content) }
}

fn entry(repo: &Repo, name: &str, content: &[u8]) -> Value {
    let (id, size) = (etag(name, content), content.len());
    let mut entry = json!({"type": "file", "oid": id, "path": name, "size": size});
    if is_lfs(name) {
        let shown = |hash| if repo.hides_hashes { "*".repeat(64) } else { hash };
        entry["oid"] = git_id(format!("a pointer to {id}").as_bytes()).into();
        entry["lfs"] = json!({"oid": shown(id), "size": size, "pointerSize": 130});
        if repo.has_xet {
            entry["xetHash"] = shown(xet::hash(content)).into();
        }
    }
    entry
}

pub fn answer(repos: &[(&str, Repo)], request: &Request, downloads: &mut Vec<String>) -> Response {
    let refuse = |status, code| (status, format!("X-Error-Code: {code}\r\n"), b"no".to_vec());
    let ok = |headers, value: Value| (200, headers, value.to_string().into_bytes());
    if request.path.contains("/former/") {
        let moved = request.path.replace("/former/", "/org/");
        return (307, format!("Location: {moved}?{}\r\n", request.query), Vec::new());
    }
    let origin = format!("http://{}", request.headers["host"]);
    let is_cdn = request.query == "cdn";
    let path = request.path.trim_start_matches("/api/models");
    let found = repos.iter().find_map(|(name, repo)| {
        let rest = path.strip_prefix(&format!("/{name}"))?;
        Some((name, repo, rest.splitn(4, '/').skip(1).collect::<Vec<_>>()))
    });
    let Some((name, repo, parts)) = found else { return refuse(401, "RepoNotFound") };
    let Some((commit, files)) = repo.at(parts.get(1).unwrap_or(&"main")) else {
        return refuse(404, "RevisionNotFound");
    };
    let file = match parts[..] {
        [] | ["revision", _] => return ok(String::new(), json!({"id": name, "sha": commit})),
        ["tree", ..] => {
            let start = request.query.strip_prefix("cursor=").map_or(0, |it| it.parse().unwrap());
            let (path, end) = (&request.path, start + PAGE);
            let link = format!("Link: <{origin}{path}?cursor={end}>; rel=\"next\"\r\n");
            let page = files.iter().skip(start).take(PAGE).map(|(name, it)| entry(repo, name, it));
            return ok(if end < files.len() { link } else { String::new() }, page.collect());
        }
        ["xet-read-token", _] => {
            let access = json!({"accessToken": "xet", "exp": u32::MAX, "casUrl": origin});
            return ok(String::new(), access);
        }
        ["resolve", _, file] if files.contains_key(file) => file,
        _ => return refuse(404, "EntryNotFound"),
    };
    match (repo.token, request.headers.get("authorization")) {
        (Some(_), None) => return refuse(401, "GatedRepo"),
        (Some(token), Some(given)) if *given != format!("Bearer {token}") => {
            return refuse(403, "GatedRepo");
        }
        _ => {}
    }
    let (content, id) = (&files[file], etag(file, &files[file]));
    let mut headers = format!("X-Repo-Commit: {commit}\r\n");
    // The hub describes weights in a redirect to the server that has them.
    if is_lfs(file) && request.method == "HEAD" && !is_cdn {
        headers += &format!("Location: {origin}{}?cdn\r\n", request.path);
        headers += &format!("X-Linked-ETag: \"{id}\"\r\nX-Linked-Size: {}\r\n", content.len());
        if repo.has_xet {
            headers += &format!("X-Xet-Hash: {}\r\n", xet::hash(content));
        }
        return (302, headers, Vec::new());
    }
    headers += &format!("ETag: \"{}\"\r\n", if is_cdn { "another" } else { &id });
    if let Some((first, last)) = request.range() {
        return (206, headers, content[first..=last.unwrap_or(content.len() - 1)].to_vec());
    }
    downloads.extend((request.method == "GET").then(|| format!("{name}/{file}")));
    (200, headers, content.clone())
}
