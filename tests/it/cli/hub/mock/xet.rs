//! A Xet store in which each file is one uncompressed chunk, in a block ("xorb") of its own.

use serde_json::json;

use super::{Repo, Request, Response};

/// A file's name in the store. The real one is a hash of its chunks, which clients do not check.
pub fn hash(content: &[u8]) -> String {
    format!("{:064x}", xxhash_rust::xxh3::xxh3_128(content))
}

/// The answer, if the request is for the store.
pub fn answer(repos: &[(&str, Repo)], request: &Request) -> Option<Response> {
    let (route, id) = request.path.rsplit_once('/')?;
    let mut contents = repos.iter().flat_map(|(_, repo)| repo.main.values());
    let content = contents.find(|content| hash(content) == id)?;
    // A chunk starts with its version, stored size, compression and full size.
    let [a, b, c, _] = u32::try_from(content.len()).unwrap().to_le_bytes();
    let block = [&[0, a, b, c, 0, a, b, c], &content[..]].concat();
    let start = request.range().map_or(0, |(first, _)| first);
    Some(match route {
        "/xorbs" => (206, String::new(), block),
        "/v2/reconstructions" if start >= content.len() => (416, String::new(), Vec::new()),
        "/v2/reconstructions" => {
            let chunks = json!({"start": 0, "end": 1});
            let plan = json!({
                "offset_into_first_range": start,
                "terms": [{"hash": id, "unpacked_length": content.len(), "range": chunks}],
                "xorbs": {id: [{
                    "url": format!("http://{}/xorbs/{id}", request.headers["host"]),
                    "ranges": [{"chunks": chunks, "bytes": {"start": 0, "end": block.len() - 1}}],
                }]},
            });
            (200, String::new(), plan.to_string().into_bytes())
        }
        _ => (404, String::new(), Vec::new()),
    })
}
