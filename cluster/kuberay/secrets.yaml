# Fill these in, in a copy outside the clone. Nothing starts with an empty password or token.
apiVersion: v1
kind: Secret
metadata: {name: privray-ray-token}
stringData:
  auth_token: ""
---
# The service's Ray has a token of its own: whoever holds it can reach the database.
apiVersion: v1
kind: Secret
metadata: {name: privray-service-ray-token}
stringData:
  auth_token: ""
---
apiVersion: v1
kind: Secret
metadata: {name: privray-postgres}
stringData:
  POSTGRES_PASSWORD: ""
---
apiVersion: v1
kind: Secret
metadata: {name: privray-service}
stringData:
  PRIVRAY_LEDGER: postgresql://privray:PASSWORD@privray-postgres/privray
  # The admin's.
  PRIVRAY_TOKEN: ""
  # These need only read the outputs.
  AWS_ACCESS_KEY_ID: ""
  AWS_SECRET_ACCESS_KEY: ""
---
apiVersion: v1
kind: Secret
metadata: {name: privray-jobs}
stringData:
  PRIVRAY_LEDGER: http://privray-serve-svc:8000
  # From `privray token create NAME --role spend --account ACCOUNT`.
  PRIVRAY_TOKEN: ""
  PRIVRAY_HOME: s3://PRIVATE-BUCKET/privray
  AWS_ACCESS_KEY_ID: ""
  AWS_SECRET_ACCESS_KEY: ""
