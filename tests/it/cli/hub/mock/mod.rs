//! A hub on loopback, which can be told to fail in the ways that the real one does.

mod api;
mod xet;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

pub use api::{COMMIT, Repo, TAGGED, etag};
pub use xet::hash as xet_hash;

/// What happens to one answer.
#[derive(Clone)]
pub enum Mishap {
    /// This status and these header lines are sent in its place.
    Status(u16, String),
    /// The connection is closed with no answer.
    Hangup,
    /// The connection is closed after half of the body.
    Cut,
    /// Nothing more is sent after half of the body.
    Stall,
    /// The body takes this long to arrive, a little at a time.
    Trickle(Duration),
    /// A bit of the last byte is wrong.
    Flip,
    /// The body has this many more bytes, or fewer.
    Resize(isize),
    /// The request's `Range` is ignored.
    Whole,
    /// The test is met at this barrier twice before the answer is sent.
    Pause(Arc<Barrier>),
}

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    query: String,
    pub headers: BTreeMap<String, String>,
    pub time: Instant,
}

/// A status, header lines and a body.
type Response = (u16, String, Vec<u8>);

#[derive(Default)]
struct State {
    requests: Vec<Request>,
    downloads: Vec<String>,
    mishaps: Vec<(String, VecDeque<Mishap>)>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(repos: impl IntoIterator<Item = (&'static str, Repo)>) -> Self {
        let (repos, state) = (Arc::new(Vec::from_iter(repos)), Arc::<Mutex<State>>::default());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (repos, state) = (repos.clone(), shared.clone());
                std::thread::spawn(move || serve(&stream, &repos, &state).ok());
            }
        });
        Self { endpoint, state }
    }

    /// Gives the next GET requests whose paths contain `part` these mishaps, one each.
    pub fn spoil(&self, part: &str, mishaps: impl IntoIterator<Item = Mishap>) {
        self.state.lock().unwrap().mishaps.push((part.into(), mishaps.into_iter().collect()));
    }

    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().requests.len()
    }

    /// The GET requests so far whose paths contain `part`.
    pub fn gets(&self, part: &str) -> Vec<Request> {
        let state = self.state.lock().unwrap();
        state.requests.iter().filter(|request| request.gets(part)).cloned().collect()
    }

    /// The files that were asked for whole, and not from Xet, since the last call, sorted.
    pub fn take_downloads(&self) -> Vec<String> {
        let mut downloads = std::mem::take(&mut self.state.lock().unwrap().downloads);
        downloads.sort();
        downloads
    }
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let first = lines.next()?;
        let headers = lines.map_while(|line| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        });
        let mut words = first.split(' ');
        let (method, target) = (words.next()?.into(), words.next()?);
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let (path, query) = (path.into(), query.into());
        Some(Self { method, path, query, headers: headers.collect(), time: Instant::now() })
    }

    fn gets(&self, part: &str) -> bool {
        self.method == "GET" && self.path.contains(part)
    }

    /// The first byte that is asked for, and the last if it is given.
    fn range(&self) -> Option<(usize, Option<usize>)> {
        let (first, last) = self.headers.get("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse().ok()?, last.parse().ok()))
    }
}

fn serve(mut stream: &TcpStream, repos: &[(&str, Repo)], state: &Mutex<State>) -> io::Result<()> {
    let Some(mut request) = Request::read(stream) else { return Ok(()) };
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let mut scripts = state.mishaps.iter_mut().filter(|(part, _)| request.gets(part));
    let mishap = scripts.find_map(|(_, mishaps)| mishaps.pop_front());
    if let Some(Mishap::Whole) = mishap {
        request.headers.remove("range");
    }
    let (mut status, mut headers, mut body) = xet::answer(repos, &request)
        .unwrap_or_else(|| api::answer(repos, &request, &mut state.downloads));
    drop(state);

    match &mishap {
        Some(Mishap::Hangup) => return Ok(()),
        Some(Mishap::Status(code, lines)) => {
            (status, headers, body) = (*code, lines.clone(), b"no".to_vec());
        }
        Some(Mishap::Flip) => *body.last_mut().unwrap() ^= 1,
        Some(Mishap::Resize(change)) => body.resize(body.len().strict_add_signed(*change), 0),
        Some(Mishap::Pause(barrier)) => _ = (barrier.wait(), barrier.wait()),
        _ => {}
    }
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(head.as_bytes())?;
    match mishap {
        _ if request.method == "HEAD" => Ok(()),
        Some(Mishap::Cut) => stream.write_all(&body[..length / 2]),
        Some(Mishap::Stall) => {
            stream.write_all(&body[..length / 2])?;
            io::copy(&mut stream, &mut io::sink()).map(drop)
        }
        Some(Mishap::Trickle(time)) => body.chunks(length.div_ceil(50)).try_for_each(|piece| {
            std::thread::sleep(time / 50);
            stream.write_all(piece)
        }),
        _ => stream.write_all(&body),
    }
}
