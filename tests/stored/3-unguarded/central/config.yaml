format_version: 1
command: release
options:
  ties: coin
  drop_quoting_rows: false
  data: owner:8b412217-4024-482c-a1b8-4708700dfe5d
  out: /tmp/stored-5/central
  epsilon: 1.0
  method: central
  encoder: /tmp/stored-5/encoder
