# `make demo`: a few minutes on two CPU cores.
format_version: 1
command: align
options:
  data: examples/help_desk.jsonl
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  epsilon: 1
  batch_size: 16
  out: runs/demo
