format_version: 1
command: release
options:
  ties: coin
  drop_quoting_rows: false
  data: owner:f0bfbdda-1aad-4838-bcbe-1673fee5cc4a
  out: /tmp/stored-5/tagged
  epsilon: 0.01
  method: privdpo
