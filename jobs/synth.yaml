# Synthetic pairs from a 7B generator. It is sized for GPUs.
#   privray submit jobs/synth.yaml --set data=votes.jsonl --set prompts=public.jsonl
format_version: 1
command: synth
options:
  prompts: prompts.jsonl
  generator: Qwen/Qwen2.5-7B-Instruct
  epsilon: 2
  max_new_tokens: 768
  out: runs/synth
