"""``recomp run``: attach the plugin to a command that knows nothing of it.

``command`` starts it, with ``startup/`` on its ``PYTHONPATH``. In each interpreter that imports
torch, ``process`` then gives trainers a callback, and ``watch`` waits for any other loop.
"""
