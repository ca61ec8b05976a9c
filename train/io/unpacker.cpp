#include "train/io/unpacker.h"

#include <zlib.h>
#include <zstd.h>

#include <cstring>
#include <utility>

#include "core/check.h"

namespace tapeformer {
namespace {

constexpr std::string_view kGzipStart = "\x1f\x8b";

// pzstd starts its files with a skippable frame.
bool starts_as_zstd(std::string_view bytes) {
  const auto magic = number_from_bytes<uint32_t>(bytes);
  return magic == ZSTD_MAGICNUMBER ||
         (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
}

}  // namespace

Unpacker::Unpacker(const std::filesystem::path& path)
    : name_(path.string()), file_(std::fopen(path.c_str(), "rbe"), std::fclose) {
  if (!file_) refuse("cannot read {}: {}", name_, std::strerror(errno));
  if (input().starts_with(kGzipStart)) {
    packing_ = "gzip";
    auto* stream = new z_stream{};
    stream_.reset(stream, [](z_stream* done) {
      inflateEnd(done);
      delete done;
    });
    constexpr int kGzipHeader = 16;
    check(inflateInit2(stream, MAX_WBITS + kGzipHeader) == Z_OK, "zlib cannot start");
  } else if (starts_as_zstd(input())) {
    packing_ = "zstd";
    ZSTD_DCtx* stream = ZSTD_createDCtx();
    check(stream != nullptr, "zstd cannot start");
    stream_.reset(stream, ZSTD_freeDCtx);
    ZSTD_DCtx_setParameter(stream, ZSTD_d_windowLogMax, 31);  // for files from zstd --long=31
  }
}

std::string Unpacker::read(size_t size) {
  std::string bytes(size, '\0');
  size_t filled = 0;
  while (filled < size && !ended_) {
    const std::span<char> out = std::span(bytes).subspan(filled);
    filled += packing_.empty()     ? copy_some(out)
              : packing_ == "gzip" ? unpack_gzip(out)
                                   : unpack_zstd(out);
  }
  bytes.resize(filled);
  return bytes;
}

// The bytes that are read and not yet used. They are enough for a signature, unless the file ends.
std::string_view Unpacker::input() {
  constexpr size_t kSignature = 4, kBlock = 1 << 16;
  if (input_.size() - used_ < kSignature && std::feof(file_.get()) == 0) {
    const size_t held = input_.erase(0, std::exchange(used_, 0)).size();
    input_.resize(held + kBlock);
    input_.resize(held + std::fread(input_.data() + held, 1, kBlock, file_.get()));
    if (std::ferror(file_.get()) != 0) refuse("cannot read {}: {}", name_, std::strerror(errno));
  }
  return std::string_view(input_).substr(used_);
}

size_t Unpacker::copy_some(std::span<char> out) {
  const size_t count = input().copy(out.data(), out.size());
  used_ += count;
  ended_ = count == 0;
  return count;
}

size_t Unpacker::unpack_gzip(std::span<char> out) {
  auto* stream = static_cast<z_stream*>(stream_.get());
  const std::string_view in = input();
  if (!in_member_ && !in.starts_with(kGzipStart)) {
    ended_ = in.empty();
    // Zeros at the end are padding, as gzip itself takes them.
    if (!ended_ && in.find_first_not_of('\0') != std::string::npos)
      damaged("what follows a gzip member is not gzip");
    used_ += in.size();
    return 0;
  }
  if (!in_member_) inflateReset(stream);
  stream->next_in = reinterpret_cast<Bytef*>(input_.data() + used_);
  stream->avail_in = in.size();
  stream->next_out = reinterpret_cast<Bytef*>(out.data());
  stream->avail_out = out.size();
  const int status = inflate(stream, Z_NO_FLUSH);
  if (status == Z_BUF_ERROR) damaged("unexpected end of file");
  if (status != Z_OK && status != Z_STREAM_END)
    damaged(stream->msg != nullptr ? stream->msg : zError(status));
  used_ += in.size() - stream->avail_in;
  in_member_ = status == Z_OK;
  return out.size() - stream->avail_out;
}

size_t Unpacker::unpack_zstd(std::span<char> out) {
  const std::string_view in = input();
  ended_ = in.empty() && !in_member_;
  if (ended_) return 0;
  ZSTD_inBuffer from{in.data(), in.size(), 0};
  ZSTD_outBuffer to{out.data(), out.size(), 0};
  const size_t status = ZSTD_decompressStream(static_cast<ZSTD_DCtx*>(stream_.get()), &to, &from);
  if (ZSTD_isError(status) != 0) damaged(ZSTD_getErrorName(status));
  in_member_ = status != 0;
  if (in_member_ && in.empty() && to.pos == 0) damaged("unexpected end of file");
  used_ += from.pos;
  return to.pos;
}

void Unpacker::damaged(std::string_view cause) const {
  refuse("cannot read {}: {}. This {} file is damaged, so fetch or pack it again", name_, cause,
         packing_);
}

}  // namespace tapeformer
