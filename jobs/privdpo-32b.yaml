# PrivSFT then PrivDPO, on every weight of a 32B model. It is sized for 32 GPUs of 80 GB.
#   privray submit jobs/privdpo-32b.yaml --address URL --set data=s3://… --set held_out=s3://… --set out=s3://…
format_version: 2
gpus: 32
variables: {data: null, held_out: null, out: null, epsilon: 1}
steps:
  - command: release
    options: {data: $data, epsilon: $epsilon, out: $out/release}
  - command: align
    options: {data: $out/release, model: Qwen/Qwen2.5-32B, sft: true, workers: 32, batch_size: 256, out: $out/run}
  - command: evaluate
    options: {run: $out/run, data: $held_out}
