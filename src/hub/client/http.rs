//! The hub's HTTP interface for one repository. Each function makes one attempt.

use std::error::Error as StdError;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;

use super::fault::{Fault, Proceed};
use super::listing::{Entry, Listing, is_hex, stays_inside};
use super::settings::Settings;
use crate::common::error::{Error, ErrorKind, Result};

pub const USER_AGENT: &str = concat!("lorafuse/", env!("CARGO_PKG_VERSION"));
const MOST_JSON_BYTES: u64 = 64 << 20;
/// A page lists a thousand files, and the hub allows a repository a hundred thousand.
const MOST_PAGES: usize = 1000;
const MOST_REDIRECTS: usize = 10;

pub struct Remote {
    /// Follows redirects, which lead to the servers that hold large files.
    client: Client,
    /// Stops at a redirect, whose headers describe the file.
    direct_client: Client,
    endpoint: Url,
    name: String,
    pub authorization: HeaderMap,
    timeout: Duration,
}

/// How the hub stores a file.
pub struct Storage {
    /// The file's name among the cache's blobs.
    pub etag: String,
    pub xet_hash: Option<String>,
}

impl Remote {
    pub fn new(settings: &Settings, name: &str) -> Result<Self> {
        let refuse =
            |cause: &str| Error::new(ErrorKind::Io, format_args!("cannot use the hub: {cause}"));
        let endpoint = Url::parse(&settings.endpoint).ok();
        let endpoint = (endpoint.filter(|url| ["http", "https"].contains(&url.scheme())))
            .ok_or_else(|| refuse("HF_ENDPOINT is not a URL; begin it with https:// or http://"))?;
        let mut authorization = HeaderMap::new();
        if let Some(token) = &settings.token {
            let mut value = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
                refuse("the token has a control character; set HF_TOKEN or run `hf auth login`")
            })?;
            value.set_sensitive(true);
            authorization.insert(AUTHORIZATION, value);
        }
        let client = |redirects| {
            // This timeout is for each wait, and not for a whole transfer.
            let builder = Client::builder().user_agent(USER_AGENT).timeout(settings.timeout);
            builder.redirect(redirects).build().map_err(|error| refuse(&root_cause(&error)))
        };
        Ok(Self {
            client: client(Policy::limited(MOST_REDIRECTS))?,
            direct_client: client(Policy::none())?,
            endpoint,
            name: name.into(),
            authorization,
            timeout: settings.timeout,
        })
    }

    /// The commit that a revision names now.
    pub fn commit(&self, revision: &str) -> Result<String, Fault> {
        let info = self.json(self.get(self.api_url("revision", revision))?)?;
        let commit = info["sha"].as_str().filter(|commit| is_hex(commit, 40));
        commit.map(String::from).ok_or_else(|| nonsense("the hub names no commit"))
    }

    pub fn is_private(&self, revision: &str) -> Result<bool, Fault> {
        Ok(self.json(self.get(self.api_url("revision", revision))?)?["private"] == true)
    }

    pub fn listing(&self, commit: &str) -> Result<Listing, Fault> {
        let malformed = || nonsense("the hub's list of files is malformed");
        let (mut listing, mut url) = (Listing::new(), self.api_url("tree", commit));
        url.set_query(Some("recursive=true"));
        for _ in 0..MOST_PAGES {
            let response = self.get(url)?;
            let next = next_page(&response);
            for file in self.json(response)?.as_array().ok_or_else(malformed)? {
                if file["type"] == "file" {
                    let (name, entry) = Entry::from_hub(file).ok_or_else(malformed)?;
                    if !stays_inside(&name) {
                        return Err(nonsense(format!("its file {name} leads out of the cache")));
                    }
                    listing.insert(name, entry);
                }
            }
            let Some(next) = next else { return Ok(listing) };
            url = next;
        }
        Err(nonsense(format!("the hub's list of files has over {MOST_PAGES} pages")))
    }

    pub fn storage(&self, commit: &str, file: &str) -> Result<Storage, Fault> {
        let mut url = self.file_url(commit, file);
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(self.request(&self.direct_client, Method::HEAD, &url))?;
            let linked_etag = header(&response, "x-linked-etag");
            // A renamed repository redirects within the hub, and says nothing of the file.
            let moved = header(&response, "location").and_then(|to| url.join(to).ok());
            if let Some(moved) = moved.filter(|to| to.origin() == url.origin())
                && linked_etag.is_none()
            {
                url = moved;
                continue;
            }
            let etag = linked_etag.or(header(&response, "etag")).unwrap_or_default();
            let etag = etag.trim_start_matches("W/").trim_matches('"');
            if !stays_inside(etag) || etag.contains('/') {
                return Err(nonsense("the hub gives it no usable ETag"));
            }
            let xet_hash = header(&response, "x-xet-hash").map(String::from);
            return Ok(Storage { etag: etag.into(), xet_hash });
        }
        Err(nonsense("the hub redirects in a circle"))
    }

    /// Fetches the rest of a file of `size` bytes, whose start may be in `partial` already.
    pub fn download(
        &self,
        commit: &str,
        file: &str,
        size: u64,
        mut partial: &File,
        progress: Proceed,
    ) -> Result<(), Fault> {
        let mut done = partial.seek(SeekFrom::End(0))?;
        let mut request = self.request(&self.client, Method::GET, &self.file_url(commit, file));
        if (1..size).contains(&done) {
            request = request.header(RANGE, format!("bytes={done}-"));
        }
        let mut response = self.send(request)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.set_len(0)?;
            done = partial.seek(SeekFrom::Start(0))?;
        }
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = response.read(&mut buffer).map_err(|it| self.read_fault(it))? {
            done += count as u64;
            if done > size {
                return Err(Fault::Damaged(format!("has more than the {size} bytes it should")));
            }
            partial.write_all(&buffer[..count])?;
            progress(done)?;
        }
        Ok(())
    }

    pub fn bytes(&self, commit: &str, file: &str, range: Range<u64>) -> Result<Vec<u8>, Fault> {
        let (first, count) = (range.start, range.end - range.start);
        if count == 0 {
            return Ok(Vec::new());
        }
        let request = self.request(&self.client, Method::GET, &self.file_url(commit, file));
        let response =
            self.send(request.header(RANGE, format!("bytes={first}-{}", range.end - 1)))?;
        if first > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
            return Err(nonsense("the hub will not send a part of it"));
        }
        let bytes = self.body(response, count)?;
        if (bytes.len() as u64) < count {
            let found = bytes.len();
            return Err(Fault::Damaged(format!("has {found} of the {count} bytes at {first}")));
        }
        Ok(bytes)
    }

    /// Where the hub hands out the address of its Xet store, and a token for it.
    pub fn xet_token_url(&self, commit: &str) -> Url {
        self.api_url("xet-read-token", commit)
    }

    /// Where it hands out a token to write there, to those who may write to the repository.
    pub fn xet_write_token_url(&self, revision: &str) -> Url {
        self.api_url("xet-write-token", revision)
    }

    pub fn get(&self, url: Url) -> Result<Response, Fault> {
        self.send(self.request(&self.client, Method::GET, &url))
    }

    pub fn json(&self, response: Response) -> Result<Value, Fault> {
        let body = self.body(response, MOST_JSON_BYTES)?;
        serde_json::from_slice(&body).map_err(|_| nonsense("the hub's answer is not JSON"))
    }

    fn api_url(&self, route: &str, revision: &str) -> Url {
        self.url(["api", "models"].into_iter().chain(self.name.split('/')).chain([route, revision]))
    }

    fn file_url(&self, commit: &str, file: &str) -> Url {
        self.url(self.name.split('/').chain(["resolve", commit]).chain(file.split('/')))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// A request, which carries the token only if it goes to the hub itself.
    fn request(&self, client: &Client, method: Method, url: &Url) -> RequestBuilder {
        let request = client.request(method, url.clone());
        let is_hub = url.origin() == self.endpoint.origin();
        if is_hub { request.headers(self.authorization.clone()) } else { request }
    }

    fn send(&self, request: RequestBuilder) -> Result<Response, Fault> {
        let response = request.send().map_err(|error| self.fault(&error))?;
        let status = response.status();
        if status.is_success() || status.is_redirection() {
            return Ok(response);
        }
        let code = header(&response, "x-error-code").map(String::from);
        Err(Fault::Status { status, code, retry_after: retry_after(&response) })
    }

    fn body(&self, response: Response, limit: u64) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        response.take(limit).read_to_end(&mut body).map_err(|error| self.read_fault(error))?;
        Ok(body)
    }

    fn fault(&self, error: &reqwest::Error) -> Fault {
        if error.is_timeout() {
            Fault::Silence(self.timeout)
        } else {
            Fault::Connection(root_cause(error))
        }
    }

    fn read_fault(&self, error: io::Error) -> Fault {
        error.downcast().map_or_else(|it| Fault::Connection(it.to_string()), |it| self.fault(&it))
    }
}

fn nonsense(cause: impl Into<String>) -> Fault {
    Fault::Nonsense(cause.into())
}

/// The innermost error, which says what happened. The outer ones repeat the URL.
pub fn root_cause(error: &dyn StdError) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Reads `Link: <URL>; rel="next"`.
fn next_page(response: &Response) -> Option<Url> {
    let mut links = header(response, "link")?.split('<').filter_map(|link| link.split_once('>'));
    let (url, _) = links.find(|(_, rest)| rest.replace('"', "").contains("rel=next"))?;
    response.url().join(url).ok()
}

/// The wait that `Retry-After` gives as seconds or a date, or else that of a spent quota, which
/// the hub gives as `RateLimit: "api";r=0;t=SECONDS`.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    if let Some(text) = header(response, "retry-after") {
        let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        return seconds(text).or_else(|| date().map(|it| Duration::from_secs(it.as_secs() + 1)));
    }
    let fields: Vec<_> = header(response, "ratelimit")?.split(';').map(str::trim).collect();
    let reset = fields.iter().find_map(|field| seconds(field.strip_prefix("t=")?));
    reset.filter(|_| fields.contains(&"r=0"))
}
