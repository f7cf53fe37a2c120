# Usage: ruby tasks.rb migrate | rollback | dump ruby|sql FILE | load ruby|sql FILE
# What the db: tasks of Rails call, on the database that PGDATABASE names.
require "active_record"

config = { adapter: "postgresql", database: ENV.fetch("PGDATABASE") }
ActiveRecord::Base.configurations = { "test" => config }
ActiveRecord::Base.establish_connection(:test)
ActiveRecord::Migrator.migrations_paths = [File.join(__dir__, "migrate")]
tasks = ActiveRecord::Tasks::DatabaseTasks
tasks.db_dir = "."
database = ActiveRecord::Base.connection_db_config

task, format, ENV["SCHEMA"] = ARGV
case task
when "migrate" then ActiveRecord::Base.connection.migration_context.migrate
when "rollback" then ActiveRecord::Base.connection.migration_context.rollback
when "dump" then tasks.dump_schema(database, format.to_sym)
when "load" then tasks.load_schema(database, format.to_sym, ENV["SCHEMA"])
else abort "unknown task #{task}"
end
