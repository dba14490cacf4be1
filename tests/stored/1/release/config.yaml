format_version: 1
command: release
options:
  ties: coin
  drop_quoting_rows: false
  data: owner:51fc2164-a4f6-4b8e-b6cc-9d84ab265523
  out: /tmp/stored-1/release
  epsilon: 2.0
  account: team
