# @package _global_
# A small language model at a long sequence: L=12, h=768, a=12, s=2048, b=1, bf16.
defaults:
  - small@model
  - _self_

model:
  layers: 12
  hidden: 768
  heads: 12
  seq_len: 2048
data:
  batch_size: 1
trainer:
  precision: bf16-mixed
optimizer:
  lr: 3.0e-4
