# many-on-s3, with one volume for compiled and tuned kernels. Only the first pods then spend time on them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../many-on-s3, volume.yaml]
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
                volumeMounts: [{name: kernels, mountPath: /cache/kernels}]
            volumes:
              - {name: kernels, persistentVolumeClaim: {claimName: shardgen-kernels}}
