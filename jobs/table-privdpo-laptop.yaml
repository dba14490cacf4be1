# The PrivDPO paper's comparison, for two CPU cores. `python -m benchmarks.papers privdpo` cuts its data and submits it.
format_version: 2
variables: {data: null, held_out: null, out: runs/table-privdpo}
steps:
  - command: sweep
    options:
      data: $data
      held_out: $held_out
      model: EleutherAI/pythia-14m
      methods: [dpo, privdpo, rr, duchi, piecewise, dp-sgd]
      losses: [unbiased, likelihood]
      epsilons: [1]
      # The paper protects each row, and not each person.
      protect: row
      seeds: [0, 1, 2]
      fresh_coins: true
      epochs: 1
      batch_size: 32
      learning_rate: 0.0001
      validation_pairs: 0
      max_pairs: 300
      out: $out
