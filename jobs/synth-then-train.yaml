# Synthetic pairs, then SFT and DPO on them at no further cost. It is sized for GPUs.
#   privray submit jobs/synth-then-train.yaml --set data=votes.jsonl --set held_out=… --set prompts=public.jsonl
format_version: 2
variables:
  data: null
  held_out: null
  prompts: null
  generator: Qwen/Qwen2.5-7B-Instruct
  model: Qwen/Qwen2.5-3B
  epsilon: 2
  out: runs/synth-then-train
steps:
  - command: synth
    options: {data: $data, prompts: $prompts, generator: $generator, epsilon: $epsilon, out: $out/set}
  - command: align
    options: {data: $out/set, model: $model, sft: true, out: $out/run}
  - command: evaluate
    options: {run: $out/run, data: $held_out}
