apiVersion: batch/v1
kind: Job
metadata:
  name: shardgen
  labels: {app.kubernetes.io/name: shardgen}
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  activeDeadlineSeconds: 86400  # caps the cost; applying the Job again resumes it
  backoffLimitPerIndex: 3
  podReplacementPolicy: Failed  # a replacement starts after the last checkpoint, not beside it
  podFailurePolicy:
    rules:  # the first that matches wins
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # stopped, with its progress saved
        onExitCodes: {containerName: shardgen, operator: In, values: [75]}
      - action: FailJob  # bad settings or input
        onExitCodes: {containerName: shardgen, operator: In, values: [2]}
      - action: FailIndex  # too many of its rows failed
        onExitCodes: {containerName: shardgen, operator: In, values: [4]}
      - action: Count  # a passing fault, or an unfit node
        onExitCodes: {containerName: shardgen, operator: In, values: [1, 3]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardgen}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 30  # a stop saves and ends within ten
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H200]}]
              - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-h200-141gb]}]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shardgen
          image: shardgen
          args: [run, /config/job.toml]
          env:
            - {name: SHARDGEN_WORKER_COUNT, value: "1"}
            - {name: SHARDGEN_HEARTBEAT_FILE, value: /tmp/alive}
            - {name: SHARDGEN_TERMINATION_LOG, value: /dev/termination-log}
            # A pod that is evicted for its disk limit is no disruption. Without this it would exit 75 for ever.
            - {name: SHARDGEN_REQUIRE_PROGRESS, value: "true"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shardgen-hub, key: token, optional: true}
          resources:  # a pod that uses more disk than it requests is the first that a full node evicts
            requests: {cpu: "12", memory: 96Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: 1}
            limits: {memory: 96Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: 1}
          livenessProbe:  # the file stays fresh during a download, and goes stale when the engine stalls
            exec:
              command: [sh, -c, 'test -n "$(find "$SHARDGEN_HEARTBEAT_FILE" -mmin -1)"']
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: cache, mountPath: /cache}  # models and compiled kernels
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: shardgen-job}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
