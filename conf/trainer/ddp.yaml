# Two data-parallel processes: on two GPUs, or on the CPU where there is none.
defaults:
  - default

strategy: ddp
devices: 2
