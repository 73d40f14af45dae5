# Arguments of lightning.Trainer. Add any other with a plus: +trainer.limit_train_batches=10
accelerator: auto  # a GPU if there is one
devices: 1
strategy: auto
precision: 32-true
max_steps: 150
log_every_n_steps: 1
accumulate_grad_batches: 1
gradient_clip_val: 1.0
deterministic: true  # without it, two runs on a GPU differ whatever the policy
enable_progress_bar: true
enable_checkpointing: false
enable_model_summary: false
