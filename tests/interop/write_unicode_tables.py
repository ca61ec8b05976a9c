"""Prints train/tokenizers/unicode_tables.h, by asking `tokenizers` about every character.

Run it with Python 3.11, whose Unicode 14 is that of the oldest PCRE2 that we support, and with `regex` installed.
"""

import itertools
import textwrap
import unicodedata

import regex
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

ALL = [chr(code) for code in range(0x110000) if not 0xD800 <= code <= 0xDFFF]
ASSIGNED = regex.findall(r"[^\p{Cn}\p{Co}]", "".join(ALL))


def removed_by(normalizer, characters):
    return set(characters) - set(normalizer.normalize_str("".join(characters)))


def with_property(name):
    return removed_by(normalizers.Replace(Regex(rf"\p{{{name}}}"), ""), ASSIGNED)


def cut_out_by(pre_tokenizer):
    pieces = pre_tokenizer.pre_tokenize_str("aa" + "aa".join(ASSIGNED) + "aa")
    return {piece for piece, _ in pieces if len(piece) == 1}


def runs(characters, label=lambda character: ""):
    """The initialiser of each run of neighbours that have the same label."""
    ordered = enumerate(sorted(characters))
    for (_, extra), group in itertools.groupby(ordered, lambda item: (ord(item[1]) - item[0], label(item[1]))):
        codes = [ord(character) for _, character in group]
        yield f"{{0x{codes[0]:X},0x{codes[-1]:X}{extra}}}"


def table(comment, kind, name, entries):
    entries = list(entries)
    body = textwrap.fill(", ".join(entries), 100, initial_indent="    ", subsequent_indent="    ")
    print(f"// {comment}\ninline constexpr std::array<{kind}, {len(entries)}> {name} = {{{{\n{body}}}}};\n")


def unknown_to_normal_forms():
    nfd = normalizers.NFD().normalize_str
    decomposed = {c: nfd(c) for c in regex.findall(r"\p{NFD_QC=N}", "".join(ASSIGNED))}
    known = {c for c, parts in decomposed.items() if parts != c}
    known |= {part for parts in decomposed.values() for part in parts[1:]}
    # A combining mark changes places with the one of the highest class, or with one of the lowest.
    return {
        c
        for c in regex.findall(r"[\P{ccc=0}\p{NFD_QC=N}\p{NFC_QC=M}]", "".join(ASSIGNED))
        if c not in known and all(nfd(text) == text for text in ("\u0345" + c, c + "\u0334"))
    }


def main():
    assert unicodedata.unidata_version == "14.0.0"
    names = {unicodedata.category(c) for c in ASSIGNED} - {"Cn"}
    category = {c: name for name in names for c in with_property(name)}
    print(f"""#pragma once

// What Hugging Face's tokenizers {tokenizers.__version__} knows of Unicode, where our libraries know otherwise.
// Its parts follow several versions of Unicode. tests/interop/write_unicode_tables.py prints this.

#include <array>

// clang-format off
namespace tapeformer::unicode_tables {{

struct Run {{ char32_t first, last; }};
struct Change {{ char32_t first, last, stand_in; }};
struct Shift {{ char32_t first, last; int by; }};
""")
    changed = [c for c in category if category[c] != unicodedata.category(c)]
    stand_ins = {(name, len(c.encode())): c for c, name in sorted(category.items()) if name == unicodedata.category(c)}
    changes = runs(changed, lambda c: f",0x{ord(stand_ins[category[c], len(c.encode())]):X}")
    table("New since Unicode 14, each with an old character of its category and length.", "Change", "kChanges", changes)
    numerals = cut_out_by(pre_tokenizers.Digits(individual_digits=True)) - with_property("N")
    table(r"What the Digits pre-tokenizer takes besides \p{N}.", "Run", "kFurtherDigits", runs(numerals))
    table("BERT's punctuation.", "Run", "kPunctuation", runs(cut_out_by(pre_tokenizers.BertPreTokenizer())))
    controls = removed_by(normalizers.BertNormalizer(True, False, False, False), ALL)
    controls -= with_property("Z") | set("\t\n\r")  # these become spaces
    table("What BERT's clean_text drops.", "Run", "kControls", runs(controls))
    strip = normalizers.BertNormalizer(False, False, True, False).normalize_str
    table("What BERT's strip_accents drops.", "Run", "kAccents", runs(c for c in ASSIGNED if not strip(c)))
    table("Characters too new for its NFC and NFD.", "Run", "kNeverNormalised", runs(unknown_to_normal_forms()))
    lower = normalizers.Lowercase().normalize_str
    capitals = runs((c for c in ASSIGNED if lower(c) != c.lower()), lambda c: f",{ord(lower(c)) - ord(c)}")
    table("Capitals newer than Unicode 14, and how far on their small letters are.", "Shift", "kCapitals", capitals)
    print("}  // namespace tapeformer::unicode_tables\n// clang-format on")


if __name__ == "__main__":
    main()
