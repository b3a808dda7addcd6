//! Where events come from. Each source yields them in time order.

mod input;
pub mod live;
mod recording;

pub use input::Input;
pub use live::Counts;
pub use recording::{Facts, KernelNames, ReadError, Recording, SampledEvent};

/// What an input turned out to be.
pub enum Opened {
    Recording(Box<dyn Recording>),
    /// Not events. It is still unread, and may be a finished profile.
    Other(Input),
}

/// Knows each kind of recording by its first bytes.
pub fn open(input: Input) -> Result<Opened, ReadError> {
    Ok(match input.head() {
        [] => return Err(ReadError::Empty),
        _ => Opened::Other(input),
    })
}
