# The torch engines on one to four pods of one GPU each. It needs common.yaml and a secret: see docs/deployment.md.
#
# A pod has room for one Encoder and one Decoder, which hand windows over without leaving its GPU.

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: rayscribe
spec:
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: 600  # After an upgrade, how long the old cluster has to finish its requests.

  serveConfigV2: |
    http_options:
      host: 0.0.0.0  # The pod's own addresses.
      port: 8000

    logging_config:
      enable_access_log: false

    controller_options:  # These reach Serve's HTTP proxy, and cut its work for each upload.
      runtime_env:
        env_vars:
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.middleware
          RAY_SERVE_PROXY_USE_GRPC: "1"
          RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2000000000"
          RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
          RAY_max_direct_call_object_size: "1000000"
          grpc_proxy: ""

    applications:
      - name: rayscribe
        import_path: deployments.app:build
        # The application is built on the head, perhaps before any GPU pod exists, so nothing can be left to detection.
        args:
          device: cuda
          gpus_per_node: 1
          model: openai/whisper-large-v3-turbo
          precision: fp16  # fp8 is faster, on Ada and Hopper.
          # On a GPU of up to 32 GB, set features.gpu to 0, and the encoder's and decoder's batch sizes to 8 and 64.
          ingress: {min_replicas: 3, max_replicas: 12}
          features: {gpu: 0.02, min_replicas: 4, max_replicas: 16}
          encoder: {gpu: 0.3, batch_size: 16, min_replicas: 1, max_replicas: 4}
          decoder: {gpu: 0.6, batch_size: 384, min_replicas: 1, max_replicas: 4}
        deployments:  # The builder spreads the other three over the GPUs.
          - {name: Ingress, max_replicas_per_node: 3}

  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: rayscribe  # Its key auth_token.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # No replica runs here.
        # Or Ray would write uploads to disk when its object store fills. Workers take this from the head.
        system-config: >-
          '{"automatic_object_spilling_enabled": false}'
      template:
        metadata:
          labels: {app: rayscribe}
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image rayscribe:0.1.0  # Put your registry before it.
              securityContext: *container-security
              env: &env
                - name: RAYSCRIBE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: rayscribe, key: api_key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: rayscribe, key: hf_token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: 2, memory: 8Gi}
              startupProbe: &starting
                httpGet: &ray-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 120
              livenessProbe: &alive
                httpGet: *ray-health
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 30
              readinessProbe:
                httpGet: *ray-health
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10
              volumeMounts: &mounts
                - {name: cache, mountPath: /home/rayscribe/.cache}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - &cache
              name: cache
              persistentVolumeClaim: {claimName: rayscribe-cache}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 4Gi}

    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams:
          object-store-memory: "12000000000"  # Uploads pass through it. It lies in /dev/shm.
        template:
          metadata:
            labels: {app: rayscribe}
          spec:
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 60  # Ray drains for up to 30 s first.
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                securityContext: *container-security
                env: *env
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                resources:
                  limits: {cpu: 16, memory: 64Gi, nvidia.com/gpu: 1}
                startupProbe: *starting
                livenessProbe: *alive
                readinessProbe:  # Serve's proxy fails this while the pod drains.
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
                volumeMounts: *mounts
            volumes:
              - *cache
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 16Gi}
