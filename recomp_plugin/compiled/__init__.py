"""Choose what compiled layers save, on the compiler's own graph."""
