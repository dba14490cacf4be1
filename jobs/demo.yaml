# `make demo`: a few minutes on two CPU cores.
format_version: 1
command: align
options:
  data: examples/help_desk.jsonl
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  epsilon: 1
  batch_size: 16
  # With the usual 40, the flips would hide a perfect model from the verdict about one time in six.
  validation_pairs: 80
  out: runs/demo
