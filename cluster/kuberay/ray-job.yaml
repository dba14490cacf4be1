# One job, on the cluster of ray-cluster.yaml. Applied again, it goes on from where it stopped.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: privray-align
spec:
  clusterSelector: {ray.io/cluster: privray-jobs}
  submissionMode: HTTPMode
  entrypoint: >-
    set -- /opt/privray/jobs/privdpo-7b.yaml --set account=chat-votes --set out=s3://OUTPUTS/privdpo-7b
    --set data=s3://PRIVATE-BUCKET/votes --set held_out=s3://PRIVATE-BUCKET/held-out;
    privray submit "$@" --check && privray submit "$@" >/dev/null
