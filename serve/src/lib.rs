//! An OpenAI-compatible server for any device, with the proof that the device did the work.
#![forbid(unsafe_code)]
