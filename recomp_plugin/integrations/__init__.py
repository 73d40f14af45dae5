"""Thin adapters from each training host to the runtime."""
