# Release, PrivSFT then PrivDPO, and evaluate: minutes on a few CPU cores.
# If your data says who voted, ε covers each person. For each vote alone, add --set protect=row.
format_version: 2
variables:
  data: examples/help_desk.jsonl
  held_out: examples/help_desk_held_out.jsonl
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  epsilon: 1
  out: runs/privdpo-laptop
steps:
  - command: release
    options: {data: $data, epsilon: $epsilon, out: $out/release}
  - command: align
    options: {data: $out/release, model: $model, sft: true, lora: true, batch_size: 16, out: $out/run}
  - command: evaluate
    options: {run: $out/run, data: $held_out}
  - command: verify
    options: {folder: $out/run}
