#include "locking/label.h"

namespace advisory_ingest {

namespace {

constexpr size_t piece_bytes = 7;
constexpr size_t max_pieces = (NAMEDATALEN - 1) / piece_bytes;

struct Piece {
    uint8 position;
    std::array<char, piece_bytes> bytes;
};

} // namespace

Label::Label(std::string_view name)
    : name_(name.data(),
            pg_mbcliplen(name.data(), static_cast<int>(name.size()), max_pieces * piece_bytes)) {}

int Label::lock_count() const {
    return static_cast<int>((name_.size() + piece_bytes - 1) / piece_bytes);
}

LockId Label::piece(int position) const {
    Piece piece{static_cast<uint8>(position), {}};
    const auto rest = std::span(name_).subspan(position * piece_bytes);
    std::copy_n(rest.begin(), std::min(rest.size(), piece_bytes), piece.bytes.begin());
    return LockId::of_number(LockKind::label, std::bit_cast<uint64>(piece));
}

void Label::show() {
    if (!std::exchange(shown_, true))
        for (int position = 0; position < lock_count(); position++)
            locks::acquire(piece(position), ShareLock);
}

void Label::hide() {
    if (std::exchange(shown_, false))
        for (int position = 0; position < lock_count(); position++)
            locks::release(piece(position), ShareLock);
}

void Label::read_piece(const LockId &piece, NameData &name) {
    const auto [position, bytes] = std::bit_cast<Piece>(piece.number());
    if (position < max_pieces)
        std::ranges::copy(bytes, &name.data[position * piece_bytes]);
}

} // namespace advisory_ingest
