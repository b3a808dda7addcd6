//! What the terminal views compute from a profile.
