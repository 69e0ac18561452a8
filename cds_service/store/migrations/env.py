"""The Alembic environment, which runs migrations on the connection that `Store` provides."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
