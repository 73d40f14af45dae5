# Keep only the input of each layer.
defaults: [/recompute_base@_here_]
policy: full
