from alembic import context

context.configure(context.config.attributes["connection"])
context.run_migrations()
