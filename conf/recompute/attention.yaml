# Drop the quadratic attention span alone.
defaults: [/recompute_base@_here_]
policy: attention
