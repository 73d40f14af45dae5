# Drop nothing, but measure and log as the other policies do.
defaults: [/recompute_base@_here_]
policy: none
