// Usage: java JdbcBatch URL
// Sends 300 rows, of which 200 differ, to the inlet orders_in, as a sink connector does.

import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.UUID;

public class JdbcBatch {
    public static void main(String[] arguments) throws SQLException {
        try (Connection conn = DriverManager.getConnection(arguments[0]);
             PreparedStatement insert = conn.prepareStatement("INSERT INTO orders_in (id, total) VALUES (?, ?)")) {
            for (int row = 0; row < 300; row++) {
                insert.setObject(1, new UUID(0, row % 200));
                insert.setInt(2, row);
                insert.addBatch();
            }
            for (int count : insert.executeBatch())
                if (count != 1 && count != Statement.SUCCESS_NO_INFO)
                    throw new AssertionError("a row was counted as " + count);
        }
    }
}
