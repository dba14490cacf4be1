# PrivSFT then PrivDPO, on every weight of a 7B model. It is sized for 8 GPUs of 80 GB.
#   privray submit jobs/privdpo-7b.yaml --address URL --set data=s3://… --set held_out=s3://… --set out=s3://…
format_version: 2
gpus: 8
variables: {data: null, held_out: null, out: null, epsilon: 1}
steps:
  - command: release
    options: {data: $data, epsilon: $epsilon, out: $out/release}
  - command: align
    options: {data: $out/release, model: Qwen/Qwen2.5-7B, sft: true, workers: 8, batch_size: 64, out: $out/run}
  - command: evaluate
    options: {run: $out/run, data: $held_out}
