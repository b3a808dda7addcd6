//! A text table of each function's self and total share.

use std::io::{self, Write};

use crate::profile::Profile;
use crate::view::text::{self, Extent};

pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    text::functions(profile, Extent::ALL, out)
}
