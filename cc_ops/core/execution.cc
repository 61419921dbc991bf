#include "cc_ops/core/execution.h"

#include <cstdlib>
#include <stdexcept>

namespace labelguard {

std::vector<std::string> SupportedIsas() {
  std::vector<std::string> names = {"scalar", "baseline"};  // In the order of Isa.
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

Isa ChooseIsa(std::string name) {
  const std::vector<std::string> names = SupportedIsas();
  if (const char* forced = std::getenv("LABELGUARD_ISA"); name.empty() && forced) name = forced;
  if (name.empty()) name = names.back();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw std::invalid_argument("This processor has no instruction set '" + name +
                                "'. Unset LABELGUARD_ISA, or use 'scalar' or '" + names.back() +
                                "'.");
  }
  return static_cast<Isa>(found - names.begin());
}

}  // namespace labelguard
