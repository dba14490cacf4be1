format_version: 1
command: release
options:
  ties: coin
  drop_quoting_rows: false
  data: owner:6af718d4-d8b2-41e0-bc56-8e9cb9df9013
  out: /tmp/stored-5/grown-more
  epsilon: 0.01
  account: data-a360f8e6dad6
  method: privdpo
  extend: /tmp/stored-5/grown
  already_randomized: false
