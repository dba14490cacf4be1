# The cluster for jobs. Its worker groups grow from nothing.
# It needs KubeRay 1.6 or later, for `secretName`, and NVIDIA's driver 580 or later on the GPU nodes.
# A node's own disk is too small for a model, so pods claim theirs from the default storage class, which should encrypt.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: privray-jobs
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: privray-ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      metadata: &labelled
        labels: {app: privray-jobs}
      spec:
        containers:
          # A job's driver runs here and checks each model, so this needs the CUDA image's vLLM, and disk for the weights.
          - name: head
            image: privray:cuda
            envFrom: &secrets [{secretRef: {name: privray-jobs}}]
            env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]
            resources:
              limits: {cpu: "4", memory: 32Gi}
            volumeMounts:
              - {name: limits, mountPath: /home/privray/ray_bootstrap_config.yaml, subPath: limits.yaml}
              - &tmp {name: disk, mountPath: /tmp, subPath: tmp}
              - &cache {name: disk, mountPath: /home/privray/.cache, subPath: cache}
        securityContext: &writable {fsGroup: 1000}
        volumes:
          - {name: limits, configMap: {name: privray-limits}}
          - &disk
            name: disk
            ephemeral:
              volumeClaimTemplate:
                spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 500Gi}}}
  workerGroupSpecs:
    - groupName: cpu
      minReplicas: 0
      maxReplicas: 8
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
      maxReplicas: 8
      template:
        metadata: *labelled
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          # Between zones, training is slow and each byte is billed.
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - labelSelector: {matchLabels: {app: privray-jobs, ray.io/group: gpu}}
                  topologyKey: topology.kubernetes.io/zone
          securityContext: *writable
          volumes: [*disk]
          containers:
            - name: worker
              image: privray:cuda
              envFrom: *secrets
              volumeMounts: [*tmp, *cache]
              resources:
                limits:
                  cpu: "64"
                  memory: 512Gi
                  nvidia.com/gpu: "8"
                  # On EKS, to train across nodes: use the image of Dockerfile.efa, a node group with EFA enabled, and
                  # AWS's EFA device plugin. Then ask for all of a node's devices, which are 32 on a p5.48xlarge.
                  # vpc.amazonaws.com/efa: "32"
                  # hugepages-2Mi: 5120Mi
---
# Ray does not tell a job how far the groups may grow, so `privray submit` reads it here. Change the two together.
apiVersion: v1
kind: ConfigMap
metadata:
  name: privray-limits
data:
  limits.yaml: |
    available_node_types:
      cpu: {max_workers: 8, resources: {CPU: 8}}
      gpu: {max_workers: 8, resources: {CPU: 64, GPU: 8}}
