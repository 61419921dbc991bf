// The one form of an ID: the 8-byte BLAKE2b digest (RFC 7693) of its text.
#pragma once

#include <cstdint>
#include <string_view>

namespace labelguard {

// Blanks around the text do not count, nor does ".0" after a whole number.
uint64_t HashId(std::string_view text);

}  // namespace labelguard
