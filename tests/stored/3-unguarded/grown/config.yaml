format_version: 1
command: release
options:
  ties: coin
  drop_quoting_rows: false
  data: owner:e26c8a83-0efd-413d-8b86-61cc1d6334fc
  out: /tmp/stored-5/grown
  epsilon: 0.01
  method: privdpo
