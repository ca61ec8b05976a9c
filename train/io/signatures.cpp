#include "train/io/signatures.h"

#include <algorithm>
#include <array>

#include "core/check.h"

namespace tapeformer {
namespace {

using namespace std::string_view_literals;

struct Signature {
  BinaryFormat format;
  std::string_view bytes;  // ? stands for any byte
  size_t offset = 0;
};

constexpr std::string_view kUnpack = "Unpack it, and name the files that were in it";
constexpr std::string_view kRepack = "Unpack it, or pack it once with gzip or zstd";
constexpr std::string_view kConvert = "Convert it to JSON Lines or CSV";
constexpr std::string_view kNotText =
    "It holds no text, so move it out of the data, or name the text files alone";

// Each is long or odd enough that no text starts with it.
constexpr auto kSignatures = std::to_array<Signature>({
    {{"Parquet", "It can be data.path, but is not a text file"}, "PAR1\x15"},
    {{"Arrow", kConvert}, "ARROW1\0\0"sv},
    {{"Arrow", kConvert}, "\xFF\xFF\xFF\xFF??\0\0\x10\0\0\0"sv},
    {{"Avro", kConvert}, "Obj\x01"},
    {{"SQLite", kConvert}, "SQLite format 3\0"sv},
    {{"HDF5", kConvert}, "\x89HDF\r\n"},
    {{"pickle", kConvert}, "\x80?\x95????\0\0\0\0"sv},
    {{"NumPy", "Write its ids with numpy.load(FILE).astype('uint32').tofile('ids.bin')"},
     "\x93NUMPY"},
    {{"PDF", "Extract its text, as with pdftotext"}, "%PDF-"},
    {{"Microsoft Office", "Save it as plain text or CSV"}, "\xD0\xCF\x11\xE0\xA1\xB1"},
    {{"zip", "Unpack it. If it is a document (.docx, .xlsx, .epub), save it as plain text or CSV"},
     "PK\x03\x04"},
    {{"tar", kUnpack}, "ustar\0"sv, 257},
    {{"tar", kUnpack}, "ustar  \0"sv, 257},
    {{"7z", kUnpack}, "7z\xBC\xAF\x27\x1C"},
    {{"RAR", kUnpack}, "Rar!\x1A\x07"},
    {{"xz", kRepack}, "\xFD\x37zXZ\0"sv},
    {{"LZMA", kRepack}, "]\0\0??\xFF\xFF\xFF\xFF"sv},
    {{"bzip2", kRepack}, "BZh?1AY&SY"},
    {{"LZ4", kRepack}, "\x04\x22\x4D\x18"},
    // These two are met inside another packing, or where a file is read in place.
    {{"gzip", "Unpack it first"}, "\x1F\x8B\x08"},
    {{"zstd", "Unpack it first"}, "\x28\xB5\x2F\xFD"},
    {{"PNG picture", kNotText}, "\x89PNG\r\n"},
    {{"JPEG picture", kNotText}, "\xFF\xD8\xFF"},
    {{"GIF picture", kNotText}, "GIF87a"},
    {{"GIF picture", kNotText}, "GIF89a"},
    {{"WebP picture", kNotText}, "RIFF????WEBP"},
    {{"BMP picture", kNotText}, "BM????\0\0\0\0"sv},
    {{"TIFF picture", kNotText}, "II*\0"sv},
    {{"TIFF picture", kNotText}, "MM\0*"sv},
    {{"WAV audio", kNotText}, "RIFF????WAVE"},
    {{"FLAC audio", kNotText}, "fLaC\0"sv},
    {{"Ogg audio", kNotText}, "OggS\0"sv},
    {{"MP3 audio", kNotText}, "ID3?\0"sv},
    {{"MP4 or HEIF media", kNotText}, "\0\0\0?ftyp"sv},
    {{"ELF program", kNotText}, "\177ELF"},
    {{"GGUF model", kNotText}, "GGUF?\0\0\0"sv},
    {{"safetensors model", kNotText}, "???\0\0\0\0\0{\"??"sv},
});

}  // namespace

std::string BinaryFormat::refusal(const std::string& file) const {
  return fmt::format("{} is in the {} format, which is not read. {}", file, name, remedy);
}

void BinaryFormat::refuse_file(const std::string& file) const { refuse("{}", refusal(file)); }

std::optional<BinaryFormat> binary_format_of(std::string_view start) {
  const auto fits = [](char wanted, char found) { return wanted == '?' || wanted == found; };
  for (const auto& [format, bytes, offset] : kSignatures) {
    if (offset < start.size() &&
        std::ranges::equal(bytes, start.substr(offset, bytes.size()), fits))
      return format;
  }
  return std::nullopt;
}

}  // namespace tapeformer
