# Keep only the inputs of about sqrt(L) segments of layers.
defaults: [/recompute_base@_here_]
policy: sqrt
