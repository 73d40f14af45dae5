defaults:
  - _self_
  - recompute: selective
  - data: pydoc
  - trainer: default
  # Last, because the worked examples also fix the batch size, precision and learning rate.
  - model: small

seed: 0
output_dir: ${hydra:runtime.output_dir}

optimizer:  # AdamW
  lr: 1.0e-3
  weight_decay: 0.01

hydra:
  callbacks:
    sweep_table:
      _target_: recomp_plugin.demo.sweep.SweepTable
