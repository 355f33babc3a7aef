//! As much of the hub's HTTP interface as fetching uses.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::{Folder, snapshot};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TAGGED: &str = "fedcba9876543210fedcba9876543210fedcba98";

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Default)]
pub struct Repo {
    pub main: Files,
    tag: Option<(&'static str, Files)>,
    /// If set, the repository is gated: anyone may list it, and files need this token.
    pub token: Option<&'static str>,
    /// A file whose download is an error page, as when a signed link has expired.
    pub expired: Option<&'static str>,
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

#[derive(Default)]
struct Log {
    requests: usize,
    downloads: Vec<String>,
}

pub struct MockHub {
    pub endpoint: String,
    log: Arc<Mutex<Log>>,
}

struct Request {
    is_head: bool,
    path: String,
    headers: BTreeMap<String, String>,
}

/// A status, header lines and a body.
type Response = (u16, String, Vec<u8>);

impl MockHub {
    pub fn start(repos: impl IntoIterator<Item = (&'static str, Repo)>) -> Self {
        let (repos, log) = (Vec::from_iter(repos), Arc::new(Mutex::new(Log::default())));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let shared = log.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read(&stream) else { continue };
                let (status, headers, body) = answer(&repos, &request, &mut shared.lock().unwrap());
                let head = format!(
                    "HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
                    body.len()
                );
                let body = if request.is_head { &[] } else { &body[..] };
                stream.write_all(&[head.as_bytes(), body].concat()).ok();
            }
        });
        Self { endpoint, log }
    }

    pub fn requests(&self) -> usize {
        self.log.lock().unwrap().requests
    }

    /// The files that were sent whole since the last call, sorted.
    pub fn take_downloads(&self) -> Vec<String> {
        let mut downloads = std::mem::take(&mut self.log.lock().unwrap().downloads);
        downloads.sort();
        downloads
    }
}

fn read(stream: &TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let first = lines.next()?;
    let headers = lines.map_while(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    });
    let path = first.split([' ', '?']).nth(1)?.into();
    Some(Request { is_head: first.starts_with("HEAD"), path, headers: headers.collect() })
}

fn answer(repos: &[(&str, Repo)], request: &Request, log: &mut Log) -> Response {
    log.requests += 1;
    let refuse = |status, code| (status, format!("X-Error-Code: {code}\r\n"), b"no".to_vec());
    let ok = |value: Value| (200, String::new(), value.to_string().into_bytes());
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
        [] | ["revision", _] => return ok(json!({"id": name, "sha": commit})),
        ["tree", ..] => {
            let entries = (files.iter()).map(
                |(path, it)| json!({"type": "file", "oid": "", "path": path, "size": it.len()}),
            );
            return ok(entries.collect());
        }
        ["resolve", _, file] if files.contains_key(file) => file,
        _ => return refuse(404, "EntryNotFound"),
    };
    match (repo.token, request.headers.get("authorization")) {
        (Some(_), None) => return refuse(401, "GatedRepo"),
        (Some(token), Some(given)) if *given != format!("Bearer {token}") => {
            return refuse(403, "GatedRepo");
        }
        _ if repo.expired == Some(file) && !request.is_head => return refuse(403, "Expired"),
        _ => {}
    }
    let etag = xxhash_rust::xxh3::xxh3_128(&files[file]);
    let headers = format!("ETag: \"{etag:x}\"\r\nX-Repo-Commit: {commit}\r\n");
    if let Some(range) = request.headers.get("range") {
        let last: usize = range.strip_prefix("bytes=0-").unwrap().parse().unwrap();
        return (206, headers, files[file][..=last].to_vec());
    }
    log.downloads.extend((!request.is_head).then(|| format!("{name}/{file}")));
    (200, headers, files[file].clone())
}
