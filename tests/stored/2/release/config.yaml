format_version: 1
command: release
options:
  ties: coin
  drop_quoting_rows: false
  data: owner:be0f875f-1980-4f2d-b36d-5cf999bbd84a
  out: release
  epsilon: 2.0
  account: team
