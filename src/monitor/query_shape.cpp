#include "monitor/query_shape.h"

namespace advisory_ingest {

namespace {

bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

bool is_space(char c) {
    return std::string_view(" \t\n\r\f").find(c) != std::string_view::npos;
}

bool is_in_word(char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' ||
           c == '$' || IS_HIGHBIT_SET(c);
}

// Removes the next token from the text, and returns what stands for it in the shape.
std::string_view next_token(std::string_view &text) {
    const char first = text.front();
    size_t length = 1;
    const auto extend_while = [&](auto belongs) {
        while (length < text.size() && belongs(text[length]))
            length++;
    };
    const bool is_number =
        is_digit(first) || ((first == '$' || first == '-') && text.size() > 1 && is_digit(text[1]));

    if (first == '\'' || first == '"') {
        // A doubled quote closes the token and opens it again.
        bool open = true;
        extend_while([&](char c) { return c == first ? (open = !open, true) : open; });
    } else if (is_number) {
        extend_while([](char c) { return is_in_word(c) || c == '.'; });
    } else if (is_in_word(first)) {
        extend_while(is_in_word);
    } else if (is_space(first)) {
        extend_while(is_space);
    }

    const std::string_view token(text.data(), length);
    text.remove_prefix(length);
    if (is_number || first == '\'')
        return "?";
    return is_space(first) ? " " : token;
}

// Turns "?, ?" at the end into "?", and likewise "(?), (?)".
void fold_list(StringInfoData &shape) {
    const std::string_view text(shape.data, shape.len);
    for (const std::string_view pair : {"?, ?", "?,?", "(?), (?)", "(?),(?)"})
        if (text.ends_with(pair)) {
            shape.len -= static_cast<int>(pair.size() - pair.find(','));
            shape.data[shape.len] = '\0';
            return;
        }
}

} // namespace

const char *query_shape(std::string_view query) {
    StringInfoData shape;
    initStringInfo(&shape);
    while (!query.empty()) {
        const std::string_view token = next_token(query);
        if (token == " " && (shape.len == 0 || query.empty()))
            continue;
        appendBinaryStringInfo(&shape, token.data(), static_cast<int>(token.size()));
        if (token == "?" || token == ")")
            fold_list(shape);
    }
    return shape.data;
}

} // namespace advisory_ingest
