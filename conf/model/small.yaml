# Small enough to train on two CPU cores, long enough for attention to dominate its activations.
layers: 4
hidden: 128
heads: 4
seq_len: 256
attention: unfused       # unfused, or fused (scaled_dot_product_attention)
dropout: 0.1
attention_dropout: null  # null: as dropout when unfused, 0 when fused
