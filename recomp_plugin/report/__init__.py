"""Plans as tables, pictures and JSON."""
