//! What differs between the kinds of server.

use std::io;

use crate::profile::Profile;

pub struct Protocol {
    /// Names the flag, the spool's folder and the metrics.
    pub name: &'static str,
    pub path: &'static str,
    pub headers: &'static [(&'static str, &'static str)],
    /// The request bodies for a valid profile.
    pub encode: fn(&Profile) -> io::Result<Vec<Vec<u8>>>,
    /// Whether a request that was answered with this status is sent again.
    pub retries: fn(u16) -> bool,
    /// The server's reason, if the body of a successful answer says that it kept only a part.
    pub partly_refused: fn(&[u8]) -> Option<String>,
    /// The message in the body of a failure, unless the body is text itself.
    pub message: fn(&[u8]) -> Option<String>,
}
