apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: foredraft-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
