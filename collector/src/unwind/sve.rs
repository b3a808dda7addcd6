//! Frames that hold SVE vectors on aarch64. Their size depends on the length of a vector, which a sample does not
//! carry, so each length is tried.

use smallvec::SmallVec;

use super::cursor::{Cursor, Failure, Step, frame_pointer};
use super::lookahead::{Ahead, Lookahead};
use crate::event::{Arch, UserStack, WouldWait};

/// The lengths that processors can have, from 128 to 2,048 bits, in units of 8 bytes.
const VECTOR_GRANULES: [u8; 5] = [2, 4, 8, 16, 32];
/// How far the stack must go on from a caller to bear it out.
const FRAMES_AHEAD: usize = 16;

/// A length with which the stack goes on.
struct Fit {
    caller: Cursor,
    /// The instruction pointer and the stack pointer of the next frame, which determine the rest of the stack.
    next: Option<(u64, u64)>,
    /// The caller's frame pointer leads to that frame as well.
    has_frame_record: bool,
}

/// The caller, if every length that fits gives the same stack. Those that a frame pointer bears out rule out the others.
pub fn guess_caller(lookahead: &mut Lookahead<'_>, cursor: &Cursor) -> Result<Option<Cursor>, WouldWait> {
    let mut fits = SmallVec::<[Fit; 2]>::new();
    for granules in VECTOR_GRANULES {
        fits.extend(try_length(lookahead, cursor, granules)?);
    }
    if fits.iter().any(|fit| fit.has_frame_record) {
        fits.retain(|fit| fit.has_frame_record);
    }
    let agree = fits.windows(2).all(|pair| (pair[0].caller.ip, pair[0].next) == (pair[1].caller.ip, pair[1].next));
    Ok(fits.into_iter().next().filter(|_| agree).map(|fit| fit.caller))
}

fn try_length(lookahead: &mut Lookahead<'_>, cursor: &Cursor, granules: u8) -> Result<Option<Fit>, WouldWait> {
    let mut outer = cursor.clone();
    outer.vector_granules = Some(granules);
    match lookahead.rules.full_step(lookahead.process, &mut outer, lookahead.stack) {
        Ok(Step::Moved) => {}
        Err(Failure::WouldWait) => return Err(WouldWait),
        _ => return Ok(None),
    }
    let mut fit = Fit { caller: outer.clone(), next: None, has_frame_record: false };
    // Each frame is judged anew, as a function in streaming mode has another length than its callers.
    fit.caller.vector_granules = None;
    for _ in 0..FRAMES_AHEAD {
        match lookahead.step(&mut outer)? {
            Ahead::Moved if fit.next.is_none() => {
                fit.next = Some((outer.ip, outer.sp()));
                fit.has_frame_record = is_linked(&fit.caller, &outer, lookahead.stack);
            }
            Ahead::Moved => {}
            Ahead::End | Ahead::Generated => break,
            Ahead::Broken => return Ok(None),
        }
    }
    Ok(Some(fit))
}

/// Whether the frame pointer of `inner` points, within its frame, at the frame pointer and return address of `outer`.
fn is_linked(inner: &Cursor, outer: &Cursor, stack: &UserStack<'_>) -> bool {
    let fp = frame_pointer(Arch::Aarch64);
    let (Ok(record), Ok(saved)) = (inner.get(fp), outer.get(fp)) else { return false };
    (inner.sp()..outer.sp()).contains(&record)
        && stack.word(record) == Some(saved)
        && stack.word(record.wrapping_add(8)).map(|word| inner.unsigned(word)) == Some(outer.ip)
}
