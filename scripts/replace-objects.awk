# Turns an install script into the middle of the update script.
#
# Routines, views, comments and event triggers hold no data, so all of them are defined again. Any
# other statement has run already, unless the line "-- @since VERSION" comes before it. Repeating
# even a GRANT would do harm: pg_dump would take the users' own grants for the extension's.

/^-- @since / { is_new = 1 }
!in_statement && !/^[A-Z]/ { next }

!in_statement {
    in_statement = 1
    is_kept = sub(/^CREATE (FUNCTION|PROCEDURE|VIEW) /, "CREATE OR REPLACE" substr($0, 7, length($2) + 2)) ||
              /^(COMMENT ON|(CREATE|ALTER) EVENT TRIGGER) / || is_new
    is_new = 0
}

is_kept { print }

/^BEGIN ATOMIC/ { in_body = 1 }
/^END;$/ && !in_quotes { in_body = 0 }
gsub(/\$\$/, "") % 2 { in_quotes = !in_quotes }
/;$/ && !in_quotes && !in_body { in_statement = 0 }
