// The pseudorandom function behind randomised response.
#pragma once

#include "cc_ops/core/chacha.h"
#include "cc_ops/core/execution.h"

namespace labelguard {

// Writes two 63-bit integers for each (id, tag): the start of the ChaCha20 block with that input.
void KeyedDraws(const KeyWords& key, const int64_t* ids, const int64_t* tags, int64_t count,
                Isa isa, int64_t* out);

}  // namespace labelguard
