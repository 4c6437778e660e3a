"""The record of inspections. docs/history.md describes it."""
