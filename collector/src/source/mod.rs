//! Where events come from. Each source yields them in time order.

pub mod capture;
mod counts;
mod input;
pub mod live;
mod perf_data;
mod recording;

pub use counts::Counts;
pub use input::Input;
pub use recording::{Facts, KernelNames, PerfFields, ReadError, Recording, SampledEvent};

use crate::event::Event;
use crate::runtime::jit::Jits;

/// A recording that holds no names of compiled code, which are then looked for on this machine.
struct WithJits<R>(R, Jits);

impl<R: Recording> Recording for WithJits<R> {
    fn next_event(&mut self) -> Result<Option<(Event<'_>, &Facts)>, ReadError> {
        let mut next = self.0.next_event()?;
        next.iter_mut().for_each(|(event, _)| self.1.follow(event.pid, &mut event.kind));
        Ok(next)
    }

    fn facts(&self) -> &Facts {
        self.0.facts()
    }
}

/// What an input turned out to be.
pub enum Opened {
    Recording(Box<dyn Recording>),
    /// Not events. It is still unread, and may be a finished profile.
    Other(Input),
}

pub fn is_recording(head: &[u8]) -> bool {
    capture::is_capture(head) || perf_data::recognise(head).is_some()
}

/// Knows each kind of recording by its first bytes.
pub fn open(input: Input) -> Result<Opened, ReadError> {
    Ok(match input.head() {
        [] => return Err(ReadError::Empty),
        head if capture::is_capture(head) => Opened::Recording(Box::new(capture::Reader::new(input)?)),
        head if let Some(order) = perf_data::recognise(head) => {
            Opened::Recording(Box::new(WithJits(perf_data::PerfData::open(input, order)?, Jits::new(None))))
        }
        _ => Opened::Other(input),
    })
}
