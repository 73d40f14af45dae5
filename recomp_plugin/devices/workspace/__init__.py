"""A model of the memory that CPU kernels allocate and free again, held to the allocator by tests."""
