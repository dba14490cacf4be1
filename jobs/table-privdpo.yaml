# The PrivDPO paper's comparison at a 3B model's size, for HH's training and test files.
format_version: 2
gpus: 8
variables: {data: null, held_out: null, model: Qwen/Qwen2.5-3B, out: null}
steps:
  - command: sweep
    options:
      data: $data
      held_out: $held_out
      model: $model
      methods: [dpo, privdpo, rr, duchi, piecewise, dp-sgd]
      losses: [unbiased, likelihood]
      epsilons: [0.5, 1, 2]
      # The paper protects each row, and not each person.
      protect: row
      seeds: [0, 1, 2]
      fresh_coins: true
      sft: true
      workers: 8
      out: $out
