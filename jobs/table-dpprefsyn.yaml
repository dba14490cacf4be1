# The DPPrefSyn paper's comparison at a 3B model's size, for HH, Alpaca's prompts and a strong judge's URL.
#
format_version: 2
gpus: 8
variables: {data: null, held_out: null, prompts: null, judge: null, model: EleutherAI/pythia-2.8b, out: null}
steps:
  - command: sweep
    options:
      data: $data
      held_out: $held_out
      model: $model
      methods: [dpprefsyn, random-reward, dp-sgd, dpo]
      epsilons: [0.5, 1, 2, 4, 8]
      # The paper protects each row, and not each person.
      protect: row
      seeds: [0, 1, 2]
      fresh_coins: true
      prompts: $prompts
      generator: Qwen/Qwen2.5-7B-Instruct
      encoder: BAAI/bge-large-en-v1.5
      sft: true
      workers: 8
      judge: $judge
      against: chosen
      out: $out
