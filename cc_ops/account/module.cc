// What the account does for each row: hashing its ID, drawing under the key, searching the ledger.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <charconv>
#include <system_error>

#include "cc_ops/account/id_hash.h"
#include "cc_ops/account/ledger.h"
#include "cc_ops/core/keyed_draws.h"

namespace labelguard {
namespace {

namespace py = pybind11;
using namespace py::literals;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using FileTuple = std::tuple<int, uint64_t, uint64_t>;

SortedFile AsFile(const FileTuple& file) {
  return {std::get<0>(file), std::get<1>(file), std::get<2>(file)};
}

const Entry* AsEntries(const Array<uint64_t>& pairs) {
  return reinterpret_cast<const Entry*>(pairs.data());
}

template <class Integer>
Array<uint64_t> HashNumbers(const Array<Integer>& ids) {
  Array<uint64_t> hashes(ids.size());
  uint64_t* out = hashes.mutable_data();
  for (py::ssize_t i = 0; i < ids.size(); ++i) {
    char digits[20];
    const char* end = std::to_chars(digits, digits + sizeof digits, ids.data()[i]).ptr;
    out[i] = HashId({digits, static_cast<size_t>(end - digits)});
  }
  return hashes;
}

}  // namespace

PYBIND11_MODULE(_account_core, m) {
  py::register_exception<DamagedFile>(m, "DamagedFile");
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });

  m.def("hash_numbers", HashNumbers<int64_t>, "ids"_a.noconvert());
  m.def("hash_numbers", HashNumbers<uint64_t>, "ids"_a.noconvert());
  m.def("hash_texts", [](const std::vector<std::string_view>& ids) {
    Array<uint64_t> hashes(ids.size());
    std::transform(ids.begin(), ids.end(), hashes.mutable_data(), HashId);
    return hashes;
  });

  m.def("keyed_draws",
        [](const KeyWords& key, const Array<int64_t>& ids, const Array<int64_t>& tags) {
          if (tags.size() != ids.size()) throw std::invalid_argument("Pass one tag for each ID.");
          Array<int64_t> draws({ids.size(), py::ssize_t{2}});
          KeyedDraws(key, ids.data(), tags.data(), ids.size(), ChooseIsa(""), draws.mutable_data());
          return draws;
        });

  m.def(
      "insert",
      [](Array<uint64_t> table, const Array<uint64_t>& pairs) {
        Entry* slots = reinterpret_cast<Entry*>(table.mutable_data());
        const Entry* entries = AsEntries(pairs);
        for (py::ssize_t i = 0, size = table.shape(0); i < pairs.shape(0); ++i) {
          Entry& slot = SlotOf(slots, size, entries[i].name);
          if (!slot.value) slot = entries[i];
        }
      },
      "table"_a.noconvert(), "entries"_a);

  m.def(
      "find",
      [](Array<uint64_t> table, const std::vector<std::vector<FileTuple>>& shards,
         const Array<uint64_t>& names) {
        Entry* slots = reinterpret_cast<Entry*>(table.mutable_data());
        const py::ssize_t size = table.shape(0), count = names.size();
        Array<uint64_t> values(count);
        uint64_t* out = values.mutable_data();
        const uint64_t* name = names.data();
        {
          py::gil_scoped_release unlocked;
          for (py::ssize_t i = 0; i < count; ++i) out[i] = SlotOf(slots, size, name[i]).value;
          for (py::ssize_t i = 0; i < count; ++i) {
            for (const FileTuple& file : shards[name[i] % shards.size()]) {
              if (!out[i]) out[i] = Find(AsFile(file), name[i]);
            }
          }
        }
        return values;
      },
      "table"_a.noconvert(), "shards"_a, "names"_a);

  m.def("merge",
        [](const std::vector<FileTuple>& old, const Array<uint64_t>& sorted, const FileTuple& out) {
          std::vector<SortedFile> files(old.size());
          std::transform(old.begin(), old.end(), files.begin(), AsFile);
          Merge(files, AsEntries(sorted), sorted.shape(0), AsFile(out));
        });
}

}  // namespace labelguard
