// The tables of an account's ledger: one in memory for new entries, and sorted files for the rest.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace labelguard {

// The name is a pseudorandom 63-bit number. The value is never 0, which marks an empty slot.
struct Entry {
  uint64_t name, value;
};

// The slot that holds `name`, or the empty one where it belongs. `slots` is a power of two.
inline Entry& SlotOf(Entry* table, uint64_t slots, uint64_t name) {
  uint64_t place = name >> 8;
  while (table[place & (slots - 1)].value && table[place & (slots - 1)].name != name) ++place;
  return table[place & (slots - 1)];
}

// A sorted file of checksummed blocks. An entry lies in the block that its name's size points to,
// or spills into the next. So a search reads about one block, and needs no index in memory.
struct SortedFile {
  int descriptor;
  uint64_t entries;
  uint64_t tag;  // Enters each checksum, so that no other file's block can stand in.
};

struct DamagedFile : std::runtime_error {
  DamagedFile() : std::runtime_error("a block of the ledger is damaged") {}
};

// The value of `name`, or 0.
uint64_t Find(const SortedFile& file, uint64_t name);

// Writes the entries of `old` and of `sorted` to `out`, a block at a time.
void Merge(const std::vector<SortedFile>& old, const Entry* sorted, uint64_t count,
           const SortedFile& out);

}  // namespace labelguard
