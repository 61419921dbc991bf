// The table that keeps each example's first report: open addressing, with linear probing.
#pragma once

#include <algorithm>
#include <cstdint>

namespace labelguard {

// An entry is a secret pseudonym above `report_bits` bits of report, and 0 is an empty slot.
// `slots` is a power of two, and the table must have room for every entry.
//
// Replaces each entry by the first that had its pseudonym, and marks those that are the first.
inline void KeepFirstReports(int64_t* table, int64_t slots, int report_bits, int64_t* entries,
                             bool* is_first, int64_t count) {
  constexpr int64_t kAhead = 16;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t later = entries[std::min(i + kAhead, count - 1)];
    __builtin_prefetch(table + ((later >> report_bits) & (slots - 1)));
    const int64_t name = entries[i] >> report_bits;
    int64_t slot = name & (slots - 1);
    while (table[slot] != 0 && table[slot] >> report_bits != name) slot = (slot + 1) & (slots - 1);
    is_first[i] = table[slot] == 0 && entries[i] != 0;
    if (is_first[i]) table[slot] = entries[i];
    entries[i] = table[slot];
  }
}

}  // namespace labelguard
