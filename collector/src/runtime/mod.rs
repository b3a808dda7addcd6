//! Frames of interpreted and JIT-compiled code.
