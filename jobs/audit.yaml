# What a finished run still leaks. Nothing is charged. The canaries repeat its training once.
#   privray submit jobs/audit.yaml --set run=runs/first --set held_out=held-out.jsonl
format_version: 2
variables: {run: null, held_out: null}
steps:
  - command: audit votes
    options: {target: $run, held_out: $held_out, canaries: 500}
  - command: audit membership
    options: {target: $run, held_out: $held_out}
