# Python's language reference, which ships with CPython as pydoc_data.
path: null      # or a text file of your own
encoding: null  # null reads UTF-8, UTF-16 and UTF-32; name any other, such as cp1252
batch_size: 4
