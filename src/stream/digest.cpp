#include "stream/digest.h"

namespace advisory_ingest {

int64 digest_of_text(Datum text) {
    const auto *bytes = VARDATA_ANY(DatumGetByteaPP(DirectFunctionCall1(sha256_bytea, text)));
    uint64 digest = 0;
    for (size_t i = 0; i < sizeof digest; i++)
        digest = digest << 8 | static_cast<unsigned char>(bytes[i]);
    return static_cast<int64>(digest);
}

// The server's own hash will not do: it ignores a number's sign.
int64 digest_of_jsonb(Datum jsonb) {
    StringInfoData spelled;
    initStringInfo(&spelled);
    appendStringInfoSpaces(&spelled, VARHDRSZ);

    JsonbIterator *iterator = JsonbIteratorInit(&DatumGetJsonbP(jsonb)->root);
    JsonbValue value;
    for (JsonbIteratorToken token;
         (token = JsonbIteratorNext(&iterator, &value, false)) != WJB_DONE;) {
        CHECK_FOR_INTERRUPTS();
        if (token == WJB_END_ARRAY || token == WJB_END_OBJECT)
            appendStringInfoChar(&spelled, ')');
        else if (value.type == jbvArray)
            appendStringInfoChar(&spelled, value.val.array.rawScalar ? '=' : '[');
        else if (value.type == jbvObject)
            appendStringInfoChar(&spelled, '{');
        else if (value.type == jbvNull)
            appendStringInfoChar(&spelled, 'n');
        else if (value.type == jbvBool)
            appendStringInfoChar(&spelled, value.val.boolean ? 't' : 'f');
        else {
            const bool is_number = value.type == jbvNumeric;
            const std::string_view text =
                is_number ? numeric_normalize(value.val.numeric)
                          : std::string_view(value.val.string.val, value.val.string.len);
            appendStringInfoChar(&spelled, is_number ? '#' : '"');
            appendBinaryStringInfo(&spelled, text.data(), static_cast<int>(text.size()));
            appendStringInfoChar(&spelled, '\0');
        }
    }

    SET_VARSIZE(spelled.data, spelled.len);
    const int64 digest = digest_of_text(PointerGetDatum(spelled.data));
    pfree(spelled.data);
    return digest;
}

} // namespace advisory_ingest
