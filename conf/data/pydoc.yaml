# Python's language reference, which ships with CPython as pydoc_data.
path: null      # or a text file of your own
encoding: null  # null is UTF-8; name any other, such as utf-16 or cp1252
batch_size: 4
