# PrivSFT, then PrivDPO, on a 3B model. It is sized for GPUs.
#   privray submit jobs/privsft-privdpo.yaml --set data=votes.jsonl
format_version: 1
command: align
options:
  model: Qwen/Qwen2.5-3B
  epsilon: 1
  sft: true
  batch_size: 64
  out: runs/privsft-privdpo
