# The baselines that train on true votes. Each is charged in full. It is sized for GPUs.
#   privray submit jobs/baselines.yaml --set data=votes.jsonl --set epsilon=0.5
format_version: 2
variables: {data: null, model: Qwen/Qwen2.5-3B, epsilon: 1, out: runs/baselines}
steps:
  - name: dp-sgd
    command: align
    options: {data: $data, model: $model, method: dp-sgd, epsilon: $epsilon, sft: true, out: $out/dp-sgd}
  - name: duchi
    command: align
    options: {data: $data, model: $model, method: duchi, epsilon: $epsilon, sft: true, out: $out/duchi}
  - name: piecewise
    command: align
    options: {data: $data, model: $model, method: piecewise, epsilon: $epsilon, sft: true, out: $out/piecewise}
