apiVersion: v1
kind: Service
metadata: {name: privray-postgres}
spec:
  selector: {app: privray-postgres}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: privray-postgres}
spec:
  serviceName: privray-postgres
  selector:
    matchLabels: {app: privray-postgres}
  template:
    metadata:
      labels: {app: privray-postgres}
    spec:
      containers:
        - name: postgres
          image: postgres:15
          envFrom: [{secretRef: {name: privray-postgres}}]
          env:
            - {name: POSTGRES_USER, value: privray}
            - {name: PGDATA, value: /data/postgres}
          readinessProbe:
            exec: {command: [pg_isready, -U, privray]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
