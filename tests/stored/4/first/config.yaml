format_version: 3
command: release
options:
  ties: coin
  id_column: id
  annotator_column: worker
  data: owner:322afc84-bbbd-4479-b548-27b53aa37d60
  out: /tmp/stored-6/first
  epsilon: 0.01
  account: team
  fresh_coins: false
  method: privdpo
