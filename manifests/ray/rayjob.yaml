# Four H200 actors under KubeRay. Build the image with --build-arg EXTRAS=cuda,s3,ray.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardgen
spec:
  entrypoint: >-
    shardgen run /jobs/qwen3.5-image-captions.toml --ray auto --workers 4 --device cuda
    --input s3://my-bucket/input --output s3://my-bucket/output
  activeDeadlineSeconds: 86400
  backoffLimit: 2  # a new try resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.60.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app.kubernetes.io/name: shardgen}
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image registry.example.com/shardgen:h200-ray
              envFrom: &s3 [{secretRef: {name: shardgen-s3}}]
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    workerGroupSpecs:
      - groupName: h200
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {app.kubernetes.io/name: shardgen}
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: *image
                envFrom: *s3
                env:
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: shardgen-hub, key: token, optional: true}
                resources:
                  requests: {cpu: "12", memory: 96Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "12", memory: 96Gi, nvidia.com/gpu: 1}
                securityContext: *container-security
                volumeMounts: [{name: cache, mountPath: /cache}]
            volumes: [{name: cache, emptyDir: {}}]
