"""Alembic's folder. Each revision is one format of the history, and never changes."""
