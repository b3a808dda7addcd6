//! OTLP over HTTP, as gzipped protobuf.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::protocol::Protocol;
use super::split::{Limits, split};
use crate::export::otlp::{self, messages::ExportResponse};
use crate::profile::Profile;

pub const PROTOCOL: Protocol = Protocol {
    name: "otlp",
    path: "/v1development/profiles",
    headers: &[("content-type", "application/x-protobuf"), ("content-encoding", "gzip")],
    encode,
    // The specification forbids retrying any other.
    retries: |status| matches!(status, 429 | 502..=504),
    partly_refused: |body| {
        let partial = ExportResponse::decode(body).ok()?.partial_success?;
        (partial.rejected_profiles > 0).then_some(partial.error_message)
    },
    message: |body| Some(Status::decode(body).ok()?.message).filter(|message| !message.is_empty()),
};

/// `google.rpc.Status`
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

/// OTLP sets no limits. Size and samples follow Pyroscope's, as it takes OTLP too.
const LIMITS: Limits = Limits { depth: usize::MAX, labels: true, ..super::pyroscope::LIMITS };

fn encode(profile: &Profile) -> io::Result<Vec<Vec<u8>>> {
    let mut samples: Vec<_> = profile.samples.iter().collect();
    // One process's samples share the most.
    samples.sort_by_key(|sample| sample.labels);
    let parts = split(profile, &samples, LIMITS, |part, out| {
        let mut gzip = GzEncoder::new(out, Compression::fast());
        gzip.write_all(&otlp::request(part).encode_to_vec())?;
        gzip.finish().map(drop)
    })?;
    Ok(parts.into_iter().map(|part| part.gzipped).collect())
}
