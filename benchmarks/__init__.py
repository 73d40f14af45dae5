"""Step time against peak memory, for the plugin and its peers. Run `python -m benchmarks`."""
