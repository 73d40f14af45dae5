# Drop spans in order of FLOPs per byte freed (rho).
defaults: [/recompute_base@_here_]
policy: selective
