"""Tools that measure a fitted model and draw pictures of it."""
