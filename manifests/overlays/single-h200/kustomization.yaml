# One H200, with the input, the output and the caches on volumes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, volumes.yaml]
patches:
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: shardgen}
      spec:
        template:
          spec:
            containers:
              - name: shardgen
                volumeMounts: [{name: data, mountPath: /data}]
            volumes:
              - {name: data, persistentVolumeClaim: {claimName: shardgen-data}}
              - {name: cache, emptyDir: null, persistentVolumeClaim: {claimName: shardgen-cache}}
