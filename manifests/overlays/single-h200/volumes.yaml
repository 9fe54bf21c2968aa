apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shardgen-data}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 500Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shardgen-cache}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 200Gi}}
