//! One interval in a spool: its requests, whom they were made for, and its profile, in case they never arrive.
//!
//! The file begins with a line that has one mark for each request. A mark is changed in place, so that a restart sends
//! no request twice. A protobuf message follows.

use prost::Message;

pub const BATCH: &str = ".batch";
/// Version 0.1.0 spooled the bare body of each request.
pub const BARE_REQUEST: &str = ".push";

pub const WAITING: u8 = b'-';
pub const DELIVERED: u8 = b'+';
pub const REFUSED: u8 = b'!';

pub struct Batch {
    pub marks: Vec<u8>,
    pub payload: Payload,
}

#[derive(Message)]
pub struct Payload {
    #[prost(message, optional, tag = "1")]
    pub recipient: Option<Recipient>,
    /// The whole interval as gzipped pprof.
    #[prost(bytes = "vec", optional, tag = "2")]
    pub profile: Option<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "3")]
    pub requests: Vec<Vec<u8>>,
}

/// All that decides who gets to see a request. The token is no part of it, as tokens are rotated.
#[derive(Clone, PartialEq, Message)]
pub struct Recipient {
    #[prost(string, tag = "1")]
    pub url: String,
    #[prost(bytes = "vec", tag = "2")]
    pub tenant: Vec<u8>,
    /// Hosted services tell tenants by the user's name.
    #[prost(string, tag = "3")]
    pub user: String,
}

impl Batch {
    pub fn new(payload: Payload) -> Self {
        Self { marks: vec![WAITING; payload.requests.len()], payload }
    }

    /// `None` for a damaged file.
    pub fn decode(name: &str, file: Vec<u8>) -> Option<Self> {
        if name.ends_with(BARE_REQUEST) {
            return Some(Self::new(Payload { recipient: None, profile: None, requests: vec![file] }));
        }
        let end = memchr::memchr(b'\n', &file)?;
        let payload = Payload::decode(&file[end + 1..]).ok()?;
        let is_whole = payload.requests.len() == end && payload.recipient.is_some();
        is_whole.then(|| Self { marks: file[..end].into(), payload })
    }

    pub fn encode(&self) -> Vec<u8> {
        [&self.marks[..], b"\n", &self.payload.encode_to_vec()].concat()
    }

    /// The indices of the requests that are yet to be sent.
    pub fn waiting(&self) -> Vec<usize> {
        (0..self.marks.len()).filter(|&index| self.marks[index] == WAITING).collect()
    }
}
