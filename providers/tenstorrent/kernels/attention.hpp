// The blocks that pass through the softmax together. Their list is one page, of the 64 bytes that DRAM aligns reads to.
constexpr uint32_t CHUNK = 4;
