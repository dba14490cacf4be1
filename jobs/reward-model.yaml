# A reward model from randomized votes, then pairs that it ranks and a policy on those, at no further cost.
# It is sized for GPUs. `align --rounds` trains a policy on the same reward.
#   privray submit jobs/reward-model.yaml --set data=votes.jsonl --set held_out=… --set prompts=public.jsonl
format_version: 2
variables:
  data: null
  held_out: null
  prompts: null
  model: Qwen/Qwen2.5-3B-Instruct
  epsilon: 1
  out: runs/reward-model
steps:
  - command: fit-reward
    options: {data: $data, model: $model, epsilon: $epsilon, lora: true, out: $out/reward}
  - command: synth
    options: {data: $out/reward, prompts: $prompts, generator: $model, out: $out/set}
  - command: align
    options: {data: $out/set, model: $model, out: $out/policy}
  - command: evaluate
    options: {run: [$out/policy, $out/reward], data: $held_out}
