"""The commissioning report, which shows what a model detects and where its limits are."""
