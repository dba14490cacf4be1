# What privacy costs on your data. All five values of ε cost 8 together. Add --set dry_run=true to see the plan.
#   privray submit jobs/sweep.yaml --set data=votes.jsonl --set held_out=held-out.jsonl
format_version: 2
variables: {data: null, held_out: null, model: Qwen/Qwen2.5-3B, out: runs/sweep}
steps:
  - command: sweep
    options:
      data: $data
      held_out: $held_out
      model: $model
      epsilons: [0.5, 1, 2, 4, 8]
      betas: [0.1, 0.5]
      lora: true
      out: $out
