# What either RayService needs: the volume and the network policy. docs/deployment.md has the commands.

apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rayscribe-cache  # Models, TensorRT engines and compiled kernels, shared by all pods.
spec:
  accessModes: [ReadWriteMany]  # Name a storageClassName that has this, and file locks.
  resources:
    requests:
      storage: 50Gi
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rayscribe
spec:
  podSelector:
    matchLabels: {app: rayscribe}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:  # Ray's own ports. Whoever can use them can run code.
        - podSelector:
            matchLabels: {app: rayscribe}
    - ports:  # The API, which the key guards.
        - port: 8000
    - from:  # KubeRay submits the Serve config to the dashboard, with Ray's token.
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
    - from:  # Prometheus.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8080
  egress:
    - to:
        - podSelector:
            matchLabels: {app: rayscribe}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - to:  # The model hub, and the Kubernetes API for Ray's autoscaler. Not the cloud's metadata service.
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
      ports:
        - port: 443
        - port: 6443
