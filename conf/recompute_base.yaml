# The arguments of SelectiveRecompute(...). Each file in recompute/ takes these and names a policy.
# It lies outside that folder, where Hydra would list it as one more choice.
_target_: recomp_plugin.SelectiveRecompute
policy: ???
memory_budget: null      # everything on one device: 20GiB, 1.5G, 80%, bytes, or auto for what is free
activation_budget: null  # the same, less weights, gradients and optimizer state
max_rho: 50              # FLOPs per byte; applies to policy=selective with no budget
cost: time               # what orders spans under a budget: time or flops
layers: null             # class names or name patterns; null finds the repeated blocks
engine: auto             # native once it is compiled; native waits for that, python never compiles
exact: true              # false lets a budget go lower, with gradients equal up to rounding
offload: null            # where activations may wait for backward: host, or a folder
offload_limit: null      # the most that waits there; null is half of what is free
replayable: null         # names of packages, custom functions or operators that are safe to call again
