#include "stream/digest.h"

#include "keys/arguments.h"

namespace advisory_ingest {

namespace {

// The first 64 bits of a SHA-256, over pieces that need not be in memory at once.
class Digest {
public:
    Digest() { check(pg_cryptohash_init(state_)); }

    void add(char piece) { add({&piece, 1}); }
    void add(std::string_view piece) {
        if (buffered_ + piece.size() > buffer_.size())
            flush();
        if (piece.size() > buffer_.size())
            return hash(piece);
        std::ranges::copy(piece, buffer_.begin() + buffered_);
        buffered_ += piece.size();
    }

    int64 finish() {
        flush();
        std::array<uint8, PG_SHA256_DIGEST_LENGTH> bytes;
        check(pg_cryptohash_final(state_, bytes.data(), bytes.size()));
        pg_cryptohash_free(state_);
        uint64 digest = 0;
        for (size_t i = 0; i < sizeof digest; i++)
            digest = digest << 8 | bytes[i];
        return static_cast<int64>(digest);
    }

private:
    void flush() { hash({buffer_.data(), std::exchange(buffered_, 0)}); }
    void hash(std::string_view bytes) {
        check(pg_cryptohash_update(state_, reinterpret_cast<const uint8 *>(bytes.data()),
                                   bytes.size()));
    }
    void check(int status) const {
        if (status < 0)
            elog(ERROR, "could not compute SHA-256: %s", pg_cryptohash_error(state_));
    }

    pg_cryptohash_ctx *state_ = pg_cryptohash_create(PG_SHA256);
    std::array<char, 1024> buffer_; // most pieces are a few bytes
    size_t buffered_ = 0;
};

} // namespace

int64 digest_of_text(Datum value) {
    Digest digest;
    digest.add(bytes_of(value));
    return digest.finish();
}

// The server's own hash will not do: it ignores a number's sign.
int64 digest_of_jsonb(Datum jsonb) {
    Digest digest;
    const auto add_scalar = [&](char tag, std::string_view text) {
        digest.add(tag);
        digest.add(text);
        digest.add('\0');
    };

    JsonbIterator *iterator = JsonbIteratorInit(&DatumGetJsonbP(jsonb)->root);
    JsonbValue value;
    for (JsonbIteratorToken token;
         (token = JsonbIteratorNext(&iterator, &value, false)) != WJB_DONE;) {
        CHECK_FOR_INTERRUPTS();
        if (token == WJB_END_ARRAY || token == WJB_END_OBJECT)
            digest.add(')');
        else if (value.type == jbvArray)
            digest.add(value.val.array.rawScalar ? '=' : '[');
        else if (value.type == jbvObject)
            digest.add('{');
        else if (value.type == jbvNull)
            digest.add('n');
        else if (value.type == jbvBool)
            digest.add(value.val.boolean ? 't' : 'f');
        else if (value.type == jbvString)
            add_scalar('"', std::string_view(value.val.string.val, value.val.string.len));
        else {
            // A number of a few bytes can have 131,072 digits.
            char *digits = numeric_normalize(value.val.numeric);
            add_scalar('#', digits);
            pfree(digits);
        }
    }
    return digest.finish();
}

} // namespace advisory_ingest
