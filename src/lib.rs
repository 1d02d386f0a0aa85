//! Run language models through named ops, and prove which device did the work.
