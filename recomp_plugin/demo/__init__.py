"""The reference GPT, its text data and the other parts that ``train.py`` is made of."""
