// Copies a folder's files as fast as we know how: the reference that exports are timed against.
//
// As lorafuse does, it allocates each file first, works on every processor, and sends pages to the
// disk as it goes. Like `cp`, it leaves the last flush to its caller.
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <vector>

namespace {

constexpr off_t kPieceBytes = 4 << 20;

struct Piece {
  int from, to;
  off_t start, end;
};

void require(bool is_done, const char* what) {
  if (!is_done) {
    std::perror(what);
    std::_Exit(1);
  }
}

void copy(const Piece& piece) {
  off_t read = piece.start, written = piece.start;
  while (read < piece.end) {
    require(copy_file_range(piece.from, &read, piece.to, &written, piece.end - read, 0) > 0,
            "copy_file_range");
  }
  posix_fadvise(piece.to, piece.start, piece.end - piece.start, POSIX_FADV_DONTNEED);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::fputs("usage: fastest_copy FOLDER NEW_FOLDER\n", stderr);
    return 2;
  }
  const std::filesystem::path output = arguments[2];
  std::filesystem::create_directory(output);
  std::vector<Piece> pieces;
  for (const auto& file : std::filesystem::directory_iterator(arguments[1])) {
    const auto size = static_cast<off_t>(file.file_size());
    const int from = open(file.path().c_str(), O_RDONLY);
    const int to =
        open((output / file.path().filename()).c_str(), O_WRONLY | O_CREAT | O_EXCL, 0644);
    require(from >= 0 && to >= 0 && (size == 0 || fallocate(to, 0, 0, size) == 0),
            file.path().c_str());
    for (off_t start = 0; start < size; start += kPieceBytes) {
      pieces.push_back({from, to, start, std::min(size, start + kPieceBytes)});
    }
  }

  cpu_set_t processors;
  require(sched_getaffinity(0, sizeof(processors), &processors) == 0, "sched_getaffinity");
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads;
  for (int i = 0; i < CPU_COUNT(&processors); ++i) {
    threads.emplace_back([&] {
      for (size_t at = next++; at < pieces.size(); at = next++) {
        copy(pieces[at]);
      }
    });
  }
}
