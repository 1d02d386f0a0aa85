// The start of every kernel. A program's work is a count of items, which its cores take in turn.
//
// Sizes are run-time arguments, so a kernel compiles once for all shapes. The host defines a name for each of the
// program's circular buffers, and the macro HAS_ with that name.

// The arguments that all cores share. The host lists them in the order of the struct's fields, after two counts.
template <class Args>
const Args& arguments() {
  return *reinterpret_cast<const Args*>(get_common_arg_addr(2));
}

template <class Work>
void for_each_item(Work work) {
  const uint32_t items = get_common_arg_val<uint32_t>(0), cores = get_common_arg_val<uint32_t>(1);
  for (uint32_t item = get_arg_val<uint32_t>(0); item < items; item += cores) work(item);
}

constexpr uint32_t least(uint32_t a, uint32_t b) { return a < b ? a : b; }
