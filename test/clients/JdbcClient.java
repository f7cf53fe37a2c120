// Usage: java JdbcClient URL
// Calls every everyday function through JDBC.

import java.math.BigDecimal;
import java.sql.Array;
import java.sql.CallableStatement;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Types;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.UUID;
import org.postgresql.util.PGobject;

public class JdbcClient {
    static final String[] AWKWARD = {"NULL", "", " a ", "q\"uo\\te", "{a,b}", "(a,b)", "it's", "żółć 🙂"};

    static Connection conn;

    /** A parameter that is sent with setNull. */
    record Null(int type) {}

    static Object value(String query, Object... parameters) throws SQLException {
        try (PreparedStatement statement = conn.prepareStatement(query)) {
            for (int i = 0; i < parameters.length; i++) {
                if (parameters[i] instanceof Null typed)
                    statement.setNull(i + 1, typed.type());
                else
                    statement.setObject(i + 1, parameters[i]);
            }
            ResultSet result = statement.executeQuery();
            Object value = result.next() ? result.getObject(1) : null;
            return value instanceof Array array ? Arrays.asList((Object[]) array.getArray()) : value;
        }
    }

    static void gives(Object expected, String query, Object... parameters) throws SQLException {
        Object actual = value(query, parameters);
        if (!Objects.equals(expected, actual))
            throw new AssertionError(query + " gave " + actual + ", not " + expected);
    }

    static void raises(String sqlstate, String query, Object... parameters) throws SQLException {
        try {
            throw new AssertionError(query + " gave " + value(query, parameters));
        } catch (SQLException error) {
            if (!sqlstate.equals(error.getSQLState()))
                throw error;
        }
    }

    static Array array(String type, Object... elements) throws SQLException {
        return conn.createArrayOf(type, elements);
    }

    static PGobject typed(String type, String text) throws SQLException {
        PGobject object = new PGobject();
        object.setType(type);
        object.setValue(text);
        return object;
    }

    static void examples() throws SQLException {
        gives(true, "SELECT ingest_once(?, ?)", "evt-1", "{\"event\": \"click\"}");

        Array keys = conn.createArrayOf("text", new String[] {"evt-1", "evt-2"});
        Array payloads = conn.createArrayOf("jsonb", new String[] {"{\"n\": 1}", "{\"n\": 2}"});
        gives(List.of(false, true), "SELECT ingest_batch(?, ?)", keys, payloads);

        String orders = "[{\"id\": \"" + UUID.randomUUID() + "\", \"total\": 9.5}]";
        gives(List.of(true), "SELECT ingest_rows(?, 'orders')", orders);

        gives(true, "SELECT ingest_once(ROW(?::text, ?), ?, 'readings')", "oslo", 7, "{\"t\": 3}");

        conn.setAutoCommit(false);
        if ((Boolean) value("SELECT claim_once(?, 'webhooks')", UUID.randomUUID()))
            value("INSERT INTO orders (id) VALUES (?) RETURNING id", UUID.randomUUID());
        conn.commit();
        conn.setAutoCommit(true);

        gives(1L, "SELECT get_or_create_id('users', ?)", "alice");

        gives(true, "SELECT sharded_incr(?, ?)", 4242, UUID.randomUUID());
        gives(1L, "SELECT sharded_value(?)", 4242);
    }

    static void singleEvents() throws SQLException {
        String call = "SELECT ingest_once(?, ?)";
        String stored = "SELECT payload::text FROM advisory_ingest.events WHERE key = ?";
        for (Object key : new Object[] {(short) 41, 42, 1L << 40, UUID.randomUUID()}) {
            gives(true, call, key, typed("jsonb", "[1]"));
            gives(false, call, key.toString(), typed("json", "[2]"));
            gives("[1]", stored, key.toString());
        }
        for (int type : new int[] {Types.NULL, Types.OTHER, Types.VARCHAR}) {
            gives(true, call, "null " + type, new Null(type));
            raises("22004", call, new Null(type), "{}");
        }
        raises("42804", call, 1.5, "{}");

        try (CallableStatement statement = conn.prepareCall("{? = call ingest_once(?, ?, ?)}")) {
            statement.registerOutParameter(1, Types.BOOLEAN);
            statement.setString(2, "called");
            statement.setObject(3, "[3]", Types.OTHER);
            statement.setString(4, "default");
            statement.execute();
            gives(statement.getBoolean(1), "SELECT (" + stored + ") = '[3]'", "called");
        }
    }

    static void batches() throws SQLException {
        String call = "SELECT ingest_batch(?, ?)";
        gives(List.of(), call, array("uuid"), array("jsonb"));
        gives(List.of(), call, new long[0], new String[0]);
        gives(List.of(true, true, false), call, new int[] {1, 2, 1}, new String[] {"{}", null, "{}"});
        gives(List.of(true), call, array("uuid", UUID.randomUUID()), array("json", "[]"));
        gives(List.of(false, true), call, array("bigint", 2L, 3L), array("varchar", "1", "2"));
        value(call, AWKWARD, new String[AWKWARD.length]);
        for (String key : AWKWARD)
            gives(1L, "SELECT count(*) FROM advisory_ingest.events WHERE key = ?", key);
        raises("22004", call, new String[] {"a", null}, new String[2]);
        raises("22004", call, new Null(Types.ARRAY), new String[0]);
        raises("2202E", call, new String[] {"a"}, new String[0]);
    }

    static void rows() throws SQLException {
        String call = "SELECT ingest_rows(?, ?)";
        String order = "{\"id\": \"" + UUID.randomUUID() + "\"}";
        gives(List.of(true, false), call, typed("jsonb", "[" + order + "," + order + "]"), "orders");
        gives(List.of(false), call, typed("json", order), "orders");
        gives(List.of(false), call, new String[] {order}, "orders");
        gives(List.of(false), call, array("jsonb", order), "orders");
        gives(List.of(), call, "[]", "orders");
    }

    static void claims() throws SQLException {
        String call = "SELECT claim_once(?, ?, ?)";
        UUID key = UUID.randomUUID();
        gives(true, call, key, "webhooks", "body");
        gives(false, call, key.toString().toUpperCase(), "webhooks", null);
        raises("ID001", call, key, "webhooks", "other body");
        gives(List.of(false, true), "SELECT claim_batch(?, ?)", array("uuid", key, UUID.randomUUID()), "webhooks");
        gives(List.of(true, true), "SELECT claim_batch(?, 'offsets')", new long[] {1, 1L << 40});
        gives(false, "SELECT claim_once(?, 'offsets')", new BigDecimal("1.0"));
        gives(false, "SELECT claim_once(?, 'readings')", "(oslo,7)");
        gives(List.of(false, true), "SELECT claim_batch(?, 'readings')", array("text", "(oslo,7)", "(oslo,8)"));
    }

    static void guards() throws SQLException {
        String call = "SELECT ARRAY(SELECT created FROM get_or_create(NULL::users, ?, ?))";
        String alice = "{\"nick_name\": \"alice\"}";
        gives(1L, "SELECT get_or_create_id(?, ?)", "users", "alice");
        gives(List.of(true, false), call, "[{\"nick_name\": \"bob\"}, " + alice + "]", "users_nick_idx");
        gives(List.of(false), call, typed("jsonb", alice), new Null(Types.VARCHAR));
        gives(List.of(false), call, array("jsonb", alice), null);
        gives(List.of(false), call, new String[] {alice}, null);
        gives(List.of(), call, "[]", null);
        raises("23505", "INSERT INTO users (nick_name) VALUES (?) RETURNING id", "alice");
    }

    static void counters() throws SQLException {
        String call = "SELECT sharded_incr_batch(?, ?, ?)";
        gives(true, "SELECT sharded_incr(?, ?, ?, ?)", "page", 1L, 5, "default");
        gives(List.of(false, true), call, new String[] {"page", "page"}, new String[] {"1", "2"}, new int[] {5, 10});
        gives(List.of(true), call, new long[] {7}, array("uuid", UUID.randomUUID()), new Null(Types.ARRAY));
        gives(List.of(), call, new long[0], new String[0], new long[0]);
        gives(15L, "SELECT sharded_value(?)", "page");
        gives(1L, "SELECT sharded_value(?)", "7");
    }

    static void stock() throws SQLException {
        String takeAll = "SELECT sharded_take_all(?, ?, ?, ?)";
        UUID order = UUID.randomUUID(), cart = UUID.randomUUID();
        long[] products = {1, 2};
        value("SELECT sharded_incr_batch(?, ?, ?, 'stock')", products, array("uuid", cart, cart), new long[] {3, 3});
        gives("taken", "SELECT sharded_take(?, ?, ?, ?)", 1, order, 2, "stock");
        gives("refused", takeAll, products, cart, new int[] {2, 2}, "stock");
        gives(2L, "SELECT sharded_release(?, ?, ?)", "1", order.toString(), "stock");
        gives("taken", takeAll, products, cart.toString(), array("bigint", 2L, 2L), "stock");
        gives(1L, "SELECT sharded_value(?, ?)", 2L, "stock");
    }

    static void keyLocks() throws SQLException {
        String held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
        conn.setAutoCommit(false);
        value("SELECT lock_keys(?, ?)", new long[] {1, 2}, "accounts");
        long before = (Long) value(held);
        gives(true, "SELECT try_lock_keys(?, ?)", new String[] {"2", "3"}, "accounts");
        gives(true, "SELECT try_lock_keys(?, ?)", array("uuid"), "accounts");
        gives(before + 1, held);
        conn.commit();
    }

    public static void main(String[] arguments) throws SQLException {
        conn = DriverManager.getConnection(arguments[0]);
        examples();
        singleEvents();
        batches();
        rows();
        claims();
        guards();
        counters();
        stock();
        keyLocks();
    }
}
