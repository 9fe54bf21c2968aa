# Tries the image, the permissions and the way to the hub, with no GPU and no data. Its results end with the pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
nameSuffix: -smoke
configMapGenerator:
  - name: shardgen-job
    behavior: replace
    files: [job.toml, prompts.jsonl]
patches:
  - target: {kind: Job}
    patch: |
      - {op: remove, path: /spec/template/spec/affinity}
      - {op: remove, path: /spec/template/spec/tolerations}
      - {op: replace, path: /spec/activeDeadlineSeconds, value: 1800}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "2", memory: 6Gi}, limits: {memory: 6Gi}}
