"""Small models that are fitted to one product. One file holds one head."""
