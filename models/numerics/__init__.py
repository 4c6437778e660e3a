"""Fast matrix products, and the linear algebra that fitting needs."""
