apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shardgen-kernels}
spec:
  accessModes: [ReadWriteMany]  # set a storageClassName that offers this
  resources: {requests: {storage: 10Gi}}
