# One worker on one H200. The overlays say where its data is.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
configMapGenerator:
  - name: shardgen-job
    files: [job.toml]
images:
  - name: shardgen
    newName: registry.example.com/shardgen
    newTag: h200
