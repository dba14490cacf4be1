# The budget service and the models, on a Ray of their own. Until there is a run to serve, leave out `privray-models`.
# It needs KubeRay 1.6 or later, for `secretName`, and NVIDIA's driver 580 or later on the GPU nodes.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: privray
spec:
  serveConfigV2: |
    applications:
      - name: privray-budget
        route_prefix: /
        import_path: privray.workflows.ray_service:budget
        args: {budget_replicas: 2}
      - name: privray-models
        route_prefix: /v1
        import_path: privray.workflows.ray_service:models
        args:
          runs: ["aligned=s3://OUTPUTS/privdpo-7b/run"]
          gpus_per_replica: 1
          max_replicas: 4
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: privray-service-ray-token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &labelled
          labels: {app: privray-service}
        spec:
          containers:
            - name: head
              image: privray:cuda
              envFrom: &secrets [{secretRef: {name: privray-service}}]
              env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &cache [{name: disk, mountPath: /home/privray/.cache}]
          securityContext: &writable {fsGroup: 1000}
          # A node's own disk is too small for a model, so pods claim theirs from the default storage class.
          volumes: &disk
            - name: disk
              ephemeral:
                volumeClaimTemplate:
                  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 200Gi}}}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 0
        maxReplicas: 2
        template:
          metadata: *labelled
          spec:
            containers:
              - name: worker
                image: privray:cuda
                envFrom: *secrets
                env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]
                resources:
                  limits: {cpu: "8", memory: 32Gi}
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 5
        template:
          metadata: *labelled
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: privray:cuda
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                volumeMounts: *cache
            securityContext: *writable
            volumes: *disk
