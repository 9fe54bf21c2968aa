# Eight workers, each on an H200 of its own, with the input and the output on S3.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: shardgen}
      spec:
        completions: 8
        template:
          spec:
            containers:
              - name: shardgen
                env:
                  - {name: SHARDGEN_INPUT, value: "s3://my-bucket/input"}
                  - {name: SHARDGEN_OUTPUT, value: "s3://my-bucket/output"}
                envFrom:  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and if need be AWS_ENDPOINT_URL
                  - secretRef: {name: shardgen-s3}
replacements:  # Kubernetes tells a pod its index, but not how many there are
  - source: {kind: Job, fieldPath: spec.completions}
    targets:
      - select: {kind: Job}
        fieldPaths:
          - spec.parallelism
          - spec.template.spec.containers.[name=shardgen].env.[name=SHARDGEN_WORKER_COUNT].value
