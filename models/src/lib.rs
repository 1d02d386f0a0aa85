//! Checkpoints, the dense decoder, KV paging and generation.
