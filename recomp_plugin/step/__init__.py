"""Follow training steps: where each begins and ends, who plans it, and what is reported."""
