format_version: 3
command: release
options:
  ties: coin
  id_column: id
  annotator_column: worker
  data: owner:953cf66e-7f14-4f2a-9abc-8a66dee7eea1.c456070c
  out: /tmp/stored-6/second
  epsilon: 0.01
  fresh_coins: false
  method: privdpo
