# The DPPrefSyn paper's comparison, for two CPU cores. `python -m benchmarks.papers dpprefsyn` cuts its data and submits it.
format_version: 2
variables: {data: null, held_out: null, prompts: null, judge: null, out: runs/table-dpprefsyn}
steps:
  - command: sweep
    options:
      data: $data
      held_out: $held_out
      model: EleutherAI/pythia-14m
      methods: [dpprefsyn, random-reward, dp-sgd, dpo]
      epsilons: [2]
      # The paper protects each row, and not each person.
      protect: row
      seeds: [0, 1, 2]
      prompts: $prompts
      generator: HuggingFaceTB/SmolLM2-135M-Instruct
      max_prompts: 160
      candidates: 3
      max_new_tokens: 28
      sft: true
      max_steps: 20
      batch_size: 16
      learning_rate: 0.0001
      validation_pairs: 0
      judge: $judge
      temperature: 0.7
      max_pairs: 300
      out: $out
