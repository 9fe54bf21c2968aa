# Redoes the rows of many-on-s3 that are not ok, with a higher token limit. For a volume, name single-h200 below.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../many-on-s3]
patches:
  - target: {kind: Job}
    patch: |
      - {op: replace, path: /metadata/name, value: shardgen-retry}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --retry-failed}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-new-tokens=1024}
