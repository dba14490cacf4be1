format_version: 3
command: release
options:
  ties: coin
  id_column: id
  annotator_column: worker
  protect: person
  data: owner:bb7bc0ae-c406-4a58-8d39-b905b61d2d22
  out: /tmp/stored-7/central
  epsilon: 4.0
  fresh_coins: false
  method: central
  encoder: /tmp/stored-7/encoder
  editions: 3
