#include "cc_ops/account/ledger.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace labelguard {
namespace {

constexpr uint64_t kSlots = 63, kMeanEntries = 50, kBlocksAtOnce = 256;

struct FileBlock {
  Entry entries[kSlots];
  uint64_t used, checksum;
};

uint64_t HomeBlock(const SortedFile& file, uint64_t name) {
  return static_cast<unsigned __int128>(name) * (file.entries / kMeanEntries + 1) >> 63;
}

uint64_t Checksum(const SortedFile& file, uint64_t number, const FileBlock& block) {
  uint64_t sum = (file.tag + number) * 0x9e3779b97f4a7c15 + block.used + 1;
  for (const Entry& entry : block.entries) sum += entry.name + 3 * entry.value;
  return sum;
}

// Reads and checks up to `most` blocks, and at least one.
uint64_t Read(const SortedFile& file, uint64_t first, uint64_t most, FileBlock* blocks) {
  const ssize_t bytes =
      pread(file.descriptor, blocks, most * sizeof(FileBlock), first * sizeof(FileBlock));
  if (bytes < static_cast<ssize_t>(sizeof(FileBlock))) throw DamagedFile();
  const uint64_t count = bytes / sizeof(FileBlock);
  for (uint64_t i = 0; i < count; ++i) {
    const bool whole = blocks[i].checksum == Checksum(file, first + i, blocks[i]);
    if (!whole || blocks[i].used > kSlots) throw DamagedFile();
  }
  return count;
}

// Gives the entries of a file, or of an array, in order.
class Reader {
 public:
  explicit Reader(const SortedFile& file) : file_(file), left_(file.entries) {}
  Reader(const Entry* entries, uint64_t count) : next_(entries), end_(entries + count) {}

  const Entry* Peek() {
    while (next_ == end_ && left_) {
      if (block_ == filled_) {
        blocks_.resize(kBlocksAtOnce);
        filled_ = Read(file_, read_, kBlocksAtOnce, blocks_.data());
        read_ += filled_, block_ = 0;
      }
      const FileBlock& block = blocks_[block_++];
      next_ = block.entries, end_ = next_ + block.used, left_ -= block.used;
    }
    return next_ == end_ ? nullptr : next_;
  }
  Entry Take() { return *next_++; }

 private:
  SortedFile file_ = {};
  std::vector<FileBlock> blocks_;
  uint64_t left_ = 0, read_ = 0, filled_ = 0, block_ = 0;
  const Entry *next_ = nullptr, *end_ = nullptr;
};

class Writer {
 public:
  explicit Writer(const SortedFile& file) : file_(file), blocks_(1) {}

  void Add(const Entry& entry) {
    while (number_ < HomeBlock(file_, entry.name)) EndBlock();
    FileBlock& block = blocks_.back();
    block.entries[block.used++] = entry;
    if (block.used == kSlots) EndBlock();
  }

  // Every name has a home block, and the last block is not full, so every search ends in the file.
  void Finish() {
    do EndBlock();
    while (number_ <= HomeBlock(file_, INT64_MAX));
    blocks_.pop_back();
    Flush();
  }

 private:
  void EndBlock() {
    blocks_.back().checksum = Checksum(file_, number_++, blocks_.back());
    if (blocks_.size() == kBlocksAtOnce) Flush();
    blocks_.emplace_back();
  }

  void Flush() {
    const char* data = reinterpret_cast<const char*>(blocks_.data());
    for (size_t left = blocks_.size() * sizeof(FileBlock); left;) {
      const ssize_t done = write(file_.descriptor, data, left);
      if (done < 0) throw std::system_error(errno, std::generic_category());
      data += done, left -= done;
    }
    blocks_.clear();
  }

  SortedFile file_;
  std::vector<FileBlock> blocks_;
  uint64_t number_ = 0;
};

}  // namespace

uint64_t Find(const SortedFile& file, uint64_t name) {
  FileBlock block;
  for (uint64_t number = HomeBlock(file, name);; ++number) {
    Read(file, number, 1, &block);
    for (uint64_t i = 0; i < block.used; ++i) {
      if (block.entries[i].name == name) return block.entries[i].value;
    }
    if (block.used < kSlots || block.entries[kSlots - 1].name > name) return 0;
  }
}

void Merge(const std::vector<SortedFile>& old, const Entry* sorted, uint64_t count,
           const SortedFile& out) {
  std::vector<Reader> readers(old.begin(), old.end());
  readers.emplace_back(sorted, count);
  Writer writer(out);
  for (uint64_t i = 0; i < out.entries; ++i) {
    Reader* least = nullptr;
    for (Reader& reader : readers) {
      if (reader.Peek() && (!least || reader.Peek()->name < least->Peek()->name)) least = &reader;
    }
    if (!least) throw DamagedFile();
    writer.Add(least->Take());
  }
  writer.Finish();
}

}  // namespace labelguard
