"""Answers before any training: closed forms, ``plan_model``, and models from a config."""
