# Run on a database that was loaded from structure.sql.
require "active_record"
require "minitest/autorun"

ActiveRecord::Base.establish_connection(adapter: "postgresql", database: ENV.fetch("PGDATABASE"))

class Order < ActiveRecord::Base
  self.primary_key = "id"
end

class Click < ActiveRecord::Base; end

class ClickIn < ActiveRecord::Base
  self.table_name = "clicks_in"
end

class ShopTest < Minitest::Test
  def connection = ActiveRecord::Base.connection

  def teardown
    connection.truncate_tables(*connection.tables)
    connection.execute("SELECT advisory_ingest.reset_stream('clicks')")
  end

  def test_bulk_insert
    events = (0...300).map { |number| { event_id: "e#{number % 200}", page: "/#{number}" } }
    ClickIn.insert_all(events, returning: false)
    assert_equal events.first(200).map(&:values), Click.order(:id).pluck(:event_id, :page)
  end
  alias test_bulk_insert_again test_bulk_insert

  def test_racing_create_or_find_by
    start = Concurrent::CyclicBarrier.new(4)
    racers = (%w[2026-01-01 2027-01-01] * 2).map do |today|
      Thread.new do
        (0...50).map do |reference|
          start.wait(60)
          order = Order.create_or_find_by!(reference: reference) { |row| row.placed = today }
          order.id
        end
      end
    end
    results = racers.map(&:value).uniq
    assert_equal [Order.order(:id).ids], results
  end

  def test_the_guard_is_back_after_fixtures_have_switched_triggers_off
    connection.insert_fixtures_set("orders" => [{ "reference" => "A", "placed" => "2026-01-01" }])
    assert_raises(ActiveRecord::RecordNotUnique) { Order.create!(reference: "A", placed: "2027-01-01") }
  end

  def test_a_skipped_row_looks_stored
    Order.transaction do
      connection.execute("SELECT advisory_ingest.guard_unique('orders_reference', 'skip')")
      orders = Array.new(2) { Order.create!(reference: "A", placed: "2026-01-01") }
      assert_equal [true, nil, 1], [orders.last.persisted?, orders.last.id, Order.count]
      raise ActiveRecord::Rollback
    end
  end
end
