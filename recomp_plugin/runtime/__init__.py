"""Find layers, wrap them, follow steps and measure memory."""
