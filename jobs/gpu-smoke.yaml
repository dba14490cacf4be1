# A few minutes that try your GPUs, on the bundled sample: NCCL over all of them, bf16, DP-SGD and vLLM.
# On a cluster, add --set out=s3://…, and --set account=NAME for one that can take ε = 5 for each vote.
format_version: 2
gpus: 1
variables:
  data: examples/help_desk.jsonl
  held_out: examples/help_desk_held_out.jsonl
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  out: runs/gpu-smoke
steps:
  - name: bf16
    command: align
    options: {data: $data, model: $model, epsilon: 1, precision: bf16, batch_size: 16, checkpoint_every: 10, out: $out/bf16}
  - name: dp-sgd
    command: align
    options: {data: $data, model: $model, method: dp-sgd, epsilon: 1, precision: bf16, max_steps: 10, out: $out/dp-sgd}
  - name: vllm
    command: synth
    options:
      data: $data
      prompts: $held_out
      generator: $model
      engine: vllm
      epsilon: 1
      max_new_tokens: 32
      max_actors: 1
      out: $out/set
  - command: evaluate
    options: {run: $out/bf16, data: $held_out}
