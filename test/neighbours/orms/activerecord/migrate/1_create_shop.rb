class CreateShop < ActiveRecord::Migration[6.1]
  def change
    enable_extension "advisory_ingest"
    create_table :orders, id: false, options: "PARTITION BY RANGE (placed)" do |t|
      t.bigserial :id
      t.text :reference, null: false, index: { name: "orders_reference" }
      t.date :placed, null: false
    end
    create_table(:clicks) { |t| t.text :event_id }

    up_only do
      execute "CREATE TABLE orders_old PARTITION OF orders FOR VALUES FROM (MINVALUE) TO ('2027-01-01')"
      execute "CREATE TABLE orders_new PARTITION OF orders DEFAULT"
    end

    up_only do
      execute "SELECT advisory_ingest.guard_unique('orders_reference')"
      execute "SELECT advisory_ingest.create_stream('clicks', 'clicks', key => '{event_id}')"
      execute "SELECT advisory_ingest.create_inlet('clicks_in', 'clicks')"
    end

    add_column :clicks, :page, :text
  end
end
