format_version: 1
command: release
options:
  ties: coin
  drop_quoting_rows: false
  id_column: id
  annotator_column: who
  max_per_annotator: 2
  data: owner:d1db6fed-b172-4b90-88c9-26ac602dc66b
  out: /tmp/stored-3/first
  epsilon: 0.01
  account: team
