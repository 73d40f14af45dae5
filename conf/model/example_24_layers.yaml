# @package _global_
# The shape of GPT-2 medium: L=24, h=1024, a=16, s=1024, b=8, two bytes an element.
defaults:
  - small@model
  - _self_

model:
  layers: 24
  hidden: 1024
  heads: 16
  seq_len: 1024
data:
  batch_size: 8
trainer:
  precision: bf16-mixed
optimizer:
  lr: 3.0e-4
