"""The commissioning report: what a model can be trusted with."""
