format_version: 1
command: fit-reward
options:
  ties: coin
  drop_quoting_rows: false
  data: /tmp/stored-5/central
  out: /tmp/stored-5/reward
  method: privdpo
  sft: false
  max_steps: 1
  batch_size: 4
  revision: sha256:eb3da6dfd73c4a1246e4ae678ee99085ae9dcfa7f42dbaa7536e6e43eabf7706
  objective: bradley-terry
  denoise: true
  lora: true
  lora_rank: 2
  lora_alpha: 4.0
  lora_targets:
  - all-linear
  related_batches: false
  learning_rate: 0.001
  beta: 1.0
  max_length: 256
  seed: 0
  validation_pairs: 0
  precision: fp32
  model: /tmp/stored-5/base
