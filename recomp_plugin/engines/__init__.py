"""Record and rebuild a planned step's layers, in C++ or in Python."""
