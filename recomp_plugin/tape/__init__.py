"""The Python engine: operators, values and the recorder. It is the reference for the native one."""
