"""Run the row-wise parts of a model a tile of rows at a time, under ``exact=False``."""
