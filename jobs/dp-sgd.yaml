# SFT, then DPO, under one record-level budget, on a 3B model. It is sized for GPUs.
#   privray submit jobs/dp-sgd.yaml --set data=votes.jsonl
format_version: 1
command: align
options:
  model: Qwen/Qwen2.5-3B
  method: dp-sgd
  epsilon: 4
  sft: true
  out: runs/dp-sgd
