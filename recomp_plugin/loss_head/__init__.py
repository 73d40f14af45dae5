"""The loss head: the output projection and what follows it, a block of rows at a time."""
