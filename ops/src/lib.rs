//! Tensors, devices, ops, the provider selector and its stats.
