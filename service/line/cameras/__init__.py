"""Where frames come from. Each file has one kind of source."""
