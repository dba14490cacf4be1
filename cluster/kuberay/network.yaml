# Each Ray talks within itself and to the operator. Only the service reaches the database, and only its port 8000 is open.
# `kubectl port-forward` still reaches the dashboard, which asks for Ray's token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: privray-jobs}
spec:
  podSelector:
    matchLabels: {app: privray-jobs}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: privray-jobs}}}]
    - from: [{namespaceSelector: {}, podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}}]
      ports: [{port: 8265}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: privray-service}
spec:
  podSelector:
    matchLabels: {app: privray-service}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: privray-service}}}]
    - from: [{namespaceSelector: {}, podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}}]
      ports: [{port: 8265}]
    - ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: privray-postgres}
spec:
  podSelector:
    matchLabels: {app: privray-postgres}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: privray-service}}}]
      ports: [{port: 5432}]
