"""Training on several ranks: one file for each strategy, and agreement between ranks."""
