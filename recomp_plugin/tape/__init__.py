"""Record operators and rebuild their results. Torch's private APIs live here alone."""
