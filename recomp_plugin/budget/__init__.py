"""Hold iterations to a limit: measure each, explain what it took, and plan for that."""
